/* A mixture of experts. Each row chooses its own; the choices are sorted by expert, so that an expert's
 * weights are read once for all its rows; and each row adds up its results in the order in which it chose
 * them. */
#include "device/cpu/internal.h"

typedef struct MixWork {
    const MoeScratch *moe;
    const Experts *experts;
    Tensor out;
    Tensor in;
    Tensor scores;
    Tensor sorted; /* the scratch's two buffers, a row for each choice */
    Tensor gated;
} MixWork;

static Choice *choices_of(const MixWork *work, int row) {
    return work->moe->choices + (size_t)row * work->experts->chosen;
}

static bool is_held(const Experts *experts, int expert) {
    return expert >= experts->first && expert - experts->first < experts->count - experts->elsewhere;
}

/* ---- Routing */

/* Best first. Whatever the scores are, it chooses experts that exist. */
static void choose(Choice *choices, const float *scores, const Experts *experts) {
    for (int expert = 0; expert < experts->count; expert++) {
        int rank = MIN(expert, experts->chosen);
        for (; rank > 0 && scores[expert] > scores[choices[rank - 1].expert]; rank--)
            if (rank < experts->chosen)
                choices[rank] = choices[rank - 1];
        if (rank < experts->chosen)
            choices[rank].expert = expert;
    }
}

static bool are_finite(const float *scores, int count) {
    for (int i = 0; i < count; i++)
        if (!isfinite(scores[i]))
            return false;
    return true;
}

static void route(void *context, int row, int thread) {
    (void)thread;
    const MixWork *work = context;
    const Experts *experts = work->experts;
    const float *scores = row_of(work->scores, row);
    Choice *choices = choices_of(work, row);
    choose(choices, scores, experts);

    float best = scores[choices[0].expert];
    /* An overflow must reach the logits, even from an expert that was not chosen. */
    double total = are_finite(scores, experts->count + experts->has_shared) ? 0 : NAN;
    for (int i = 0; i < (experts->renormalizes ? experts->chosen : experts->count); i++)
        total += expf(scores[experts->renormalizes ? choices[i].expert : i] - best);
    for (int i = 0; i < experts->chosen; i++)
        choices[i].weight = (float)(expf(scores[choices[i].expert] - best) / total) *
                            (experts->scales ? experts->scales[choices[i].expert] : 1);
}

/* A counting sort. */
static void assign_places(const MixWork *work) {
    Choice *choices = work->moe->choices;
    int *ends = work->moe->ends;
    memset(ends, 0, work->experts->count * sizeof *ends);
    for (int i = 0; i < work->sorted.rows; i++)
        choices[i].place = ends[choices[i].expert]++;
    for (int expert = 1; expert < work->experts->count; expert++)
        ends[expert] += ends[expert - 1];
    for (int i = 0; i < work->sorted.rows; i++)
        choices[i].place += choices[i].expert > 0 ? ends[choices[i].expert - 1] : 0;
}

/* ---- To the experts and back */

static void scatter(void *context, int row, int thread) {
    (void)thread;
    const MixWork *work = context;
    const Choice *choices = choices_of(work, row);
    for (int i = 0; i < work->experts->chosen; i++)
        if (is_held(work->experts, choices[i].expert))
            memcpy(row_of(work->sorted, choices[i].place), row_of(work->in, row),
                   work->in.columns * sizeof(float));
}

static void multiply_by_experts(Cpu *cpu, MatmulKind kind, Tensor out, Tensor in, const Experts *experts) {
    const MoeScratch *moe = &cpu->moe;
    Tensor weights = kind == MATMUL_GATED ? experts->gate_up : experts->down;
    const float *biases = kind == MATMUL_GATED ? experts->gate_up_bias : experts->down_bias;
    int weight_rows = weights.rows / (experts->count - experts->elsewhere), used = 0;
    for (int expert = 0, first = 0; expert < experts->count; first = moe->ends[expert++]) {
        int rows = moe->ends[expert] - first, first_weight = (expert - experts->first) * weight_rows;
        if (rows > 0 && is_held(experts, expert))
            moe->products[used++] = (Matmul){
                .out = rows_of(out, first, rows),
                .in = rows_of(in, first, rows),
                .weight = rows_of(weights, first_weight, weight_rows),
                .bias = biases ? biases + first_weight : NULL,
                .glu = experts->glu,
            };
    }
    cpu_multiply_all(cpu, kind, moe->products, used);
}

static void combine(void *context, int row, int thread) {
    (void)thread;
    const MixWork *work = context;
    const Experts *experts = work->experts;
    const Choice *choices = choices_of(work, row);
    float *out = row_of(work->out, row);
    float shared_weight = experts->has_shared ? sigmoid(row_of(work->scores, row)[experts->count]) : 0;
    for (int column = 0; column < work->out.columns; column++) {
        float sum = 0;
        for (int i = 0; i < experts->chosen; i++)
            if (is_held(experts, choices[i].expert))
                sum += choices[i].weight * row_of(work->sorted, choices[i].place)[column];
        out[column] = experts->has_shared ? sum + shared_weight * out[column] : sum;
    }
}

void cpu_moe(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts) {
    Cpu *cpu = cpu_of(device);
    int places = out.rows * experts->chosen;
    MixWork work = {
        .moe = &cpu->moe,
        .experts = experts,
        .out = out,
        .in = in,
        .scores = scores,
        .sorted = tensor_of(cpu->moe.sorted, TYPE_F32, places, in.columns),
        .gated = tensor_of(cpu->moe.gated, TYPE_F32, places, experts->down.columns),
    };
    cpu_run(cpu, route, &work, out.rows);
    if (!cpu_is_working(cpu))
        return; /* some rows may have chosen nothing */
    assign_places(&work);
    cpu_run(cpu, scatter, &work, out.rows);
    multiply_by_experts(cpu, MATMUL_GATED, work.gated, work.sorted, experts);
    multiply_by_experts(cpu, MATMUL_PLAIN, work.sorted, work.gated, experts);
    cpu_run(cpu, combine, &work, out.rows);
}
