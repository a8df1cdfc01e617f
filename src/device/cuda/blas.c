/* Products of many rows, by cuBLASLt. It is column-major, so it is asked for out^T = weight * in^T. */
#include <stdlib.h>

#include "gpu.h"

enum {
    WORKSPACE_BYTES = 32 << 20
};

static bool blas_check(Gpu *gpu, cublasStatus_t status, const char *doing) {
    if (status != CUBLAS_STATUS_SUCCESS)
        device_fail(&gpu->device, status == CUBLAS_STATUS_ALLOC_FAILED ? ERROR_UNAVAILABLE : ERROR_FAULT,
                    "cuBLASLt failed while %s: %s", doing, cublasLtGetStatusString(status));
    return !gpu->device.failed;
}

bool blas_open(Gpu *gpu) {
    Blas *blas = &gpu->blas;
    const cublasOperation_t transpose = CUBLAS_OP_T;
    blas->workspace = gpu_allocate(&gpu->device, WORKSPACE_BYTES);
    cublasStatus_t status = cublasLtCreate(&blas->handle);
    status = status ?: cublasLtMatmulDescCreate(&blas->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    status = status
                 ?: cublasLtMatmulDescSetAttribute(blas->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                                   sizeof transpose);
    return blas_check(gpu, status, "starting");
}

static cublasStatus_t describe(cublasLtMatrixLayout_t *layout, DataType type, int rows, int columns) {
    static const cudaDataType types[] = {
        [TYPE_F32] = CUDA_R_32F, [TYPE_F16] = CUDA_R_16F, [TYPE_BF16] = CUDA_R_16BF};
    return cublasLtMatrixLayoutCreate(layout, types[type], columns, rows, columns);
}

static cublasStatus_t choose_algorithm(const Blas *blas, BlasPlan *plan) {
    const uint64_t workspace = WORKSPACE_BYTES;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* no partial sums in 16 bits */
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    cublasStatus_t status = cublasLtMatmulPreferenceInit(&wishes);
    status = status
                 ?: cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                         &workspace, sizeof workspace);
    status = status
                 ?: cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                         &reductions, sizeof reductions);
    status = status
                 ?: cublasLtMatmulAlgoGetHeuristic(blas->handle, blas->operation, plan->weight, plan->in,
                                                   plan->out, plan->out, &wishes, 1, &best, &found);
    plan->algorithm = best.algo;
    return status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status;
}

static const BlasPlan *plan_for(Gpu *gpu, Tensor out, Tensor in) {
    Blas *blas = &gpu->blas;
    for (size_t i = 0; i < blas->plan_count; i++) {
        const BlasPlan *plan = &blas->plans[i];
        if (plan->rows == out.rows && plan->outputs == out.columns && plan->depth == in.columns &&
            plan->out_type == out.type)
            return plan;
    }

    blas->plans = array_reserve(blas->plans, &blas->plan_capacity, blas->plan_count + 1, sizeof *blas->plans);
    BlasPlan *plan = &blas->plans[blas->plan_count++];
    *plan = (BlasPlan){.rows = out.rows, .outputs = out.columns, .depth = in.columns, .out_type = out.type};
    cublasStatus_t status = describe(&plan->weight, in.type, plan->outputs, plan->depth);
    status = status ?: describe(&plan->in, in.type, plan->rows, plan->depth);
    status = status ?: describe(&plan->out, out.type, plan->rows, plan->outputs);
    return blas_check(gpu, status ?: choose_algorithm(blas, plan), "choosing an algorithm") ? plan : NULL;
}

void blas_matmul(Gpu *gpu, Tensor out, Tensor in, Tensor weight) {
    const Blas *blas = &gpu->blas;
    const BlasPlan *plan = plan_for(gpu, out, in);
    const float one = 1, zero = 0;
    if (plan)
        blas_check(gpu,
                   cublasLtMatmul(blas->handle, blas->operation, &one, weight.data, plan->weight, in.data,
                                  plan->in, &zero, out.data, plan->out, out.data, plan->out, &plan->algorithm,
                                  blas->workspace, WORKSPACE_BYTES, gpu_stream(gpu)),
                   "multiplying");
}

void blas_close(Blas *blas) {
    for (size_t i = 0; i < blas->plan_count; i++) {
        cublasLtMatrixLayoutDestroy(blas->plans[i].weight);
        cublasLtMatrixLayoutDestroy(blas->plans[i].in);
        cublasLtMatrixLayoutDestroy(blas->plans[i].out);
    }
    free(blas->plans);
    if (blas->operation)
        cublasLtMatmulDescDestroy(blas->operation);
    if (blas->handle)
        cublasLtDestroy(blas->handle);
}
