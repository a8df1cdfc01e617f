"""Turns a preprocessed kernel file into C++ for the host: inline PTX becomes calls of ptx.hh. A filter."""

import re
import sys

# The first pattern that an instruction holds decides. {0} is its first operand, {all} all of them, {inputs}
# those that it only reads, and a name what the pattern's group of that name matched.
INSTRUCTIONS = {
    r"^$|griddepcontrol|setmaxnreg|fence|prefetch": "ptx::nothing({all})",
    r"createpolicy": "{0} = 0",
    r"mbarrier\.init": "ptx::barrier_init({all})",
    r"cp\.async\.mbarrier": "ptx::barrier_arrive_after_copies({all})",
    r"mapa.*st\.relaxed": "ptx::store_shared(emulator::shared_address_in({0}, {1}), {2})",
    r"mapa": "ptx::barrier_arrive(emulator::shared_address_in({all}))",
    r"mbarrier\.arrive": "ptx::barrier_arrive({all})",
    r"mbarrier\.try_wait": "ptx::barrier_await({all})",
    r"bulk\.tensor\.2d.*multicast": "ptx::tensor_copy({0}, {1}, {{{2}, {3}}}, {4}, {5})",
    r"bulk\.tensor.*\{(?P<zeroes>(0, )*)%2, %3\}": "ptx::tensor_copy({0}, {1}, {{{zeroes}{2}, {3}}}, {4})",
    r"cp\.async\.bulk\.shared": "ptx::bulk_copy({0}, {1}, {2}, {3})",
    r"cp\.async\.cg.*16, %2": "ptx::copy_async({0}, {1}, {2})",
    r"cp\.async\.commit": "ptx::commit_copies()",
    r"cp\.async\.wait": "ptx::await_copies({all})",
    r"bar\.sync": "emulator::meet_block({all}, false)",
    r"bar\.red\.or": "{0} = emulator::meet_block(1, {inputs}) > 0",
    r"barrier\.cluster": "emulator::meet_cluster()",
    r"atom\..*\.add": "{0} = atomicAdd({inputs})",
    r"st\.release.*u32 \[%0\], %1": "__atomic_store_n({all}, __ATOMIC_RELEASE)",
    r"ld\.acquire.*u32 %0, \[%1\]": "emulator::pause(), {0} = __atomic_load_n({1}, __ATOMIC_ACQUIRE)",
    r"st\.volatile.*v4": "ptx::store_words({all})",
    r"ld\.volatile.*v4": "ptx::load_words({all})",
    r"ld\.shared\.\w+ %0, \[%1\]": "ptx::load_shared({all})",
    r"ldmatrix.*x4\.trans": "ptx::load_matrices(true, {all})",
    r"ldmatrix.*x4": "ptx::load_matrices(false, {all})",
    r"stmatrix.*x4\.trans": "ptx::store_matrices(true, {all})",
    r"wgmma\.commit": "ptx::commit_wgmmas()",
    r"wgmma\.wait": "ptx::await_wgmmas({all})",
    r"wgmma.*m64n(?P<n>\d+)k\d+\.f32\.(?P<type>\w+)": "ptx::wgmma(ptx::{type}, {n}, &{0}, {inputs})",
    r"mma\.sync.*m16n8k\d+\.row\.col\.f32\.(?P<type>\w+)": "ptx::mma(ptx::{type}, &{0}, {inputs})",
    r"ex2\.approx\.ftz": "{0} = ptx::flushed(exp2f({1}))",
    r"rcp\.approx\.ftz": "{0} = ptx::flushed(1 / {1})",
    r"tanh\.approx": "{0} = tanhf({1})",
    r"prmt\.b32 %0, %1, 0, %2": "{0} = ptx::permute_bytes({inputs})",
    r"lop3.*(?P<table>0x\w+);": "{0} = ptx::logic({inputs}, {table})",
}
TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[():]')


def parse_asm(text, start):
    """From after its opening parenthesis: the template, the outputs, the inputs, and where it ends."""
    template, sections, depth = "", [[]], 0
    for token in TOKEN.finditer(text, start):
        if token[0] == "(":
            depth += 1
            start = token.start() if depth == 1 else start
        elif token[0] == ")" and depth == 0:
            return template, *(*sections, [], [])[1:3], token.end()
        elif token[0] == ")":
            depth -= 1
            sections[-1] += [text[start : token.end()]] if depth == 0 else []
        elif depth == 0 and token[0] == ":":
            sections.append([])
        elif len(sections) == 1:
            template += token[0][1:-1]
    sys.exit("an asm statement does not end")


def call_for(template, outputs, inputs):
    for pattern, call in INSTRUCTIONS.items():
        if match := re.search(pattern, template):
            operands = outputs + inputs
            return call.format(
                *operands, all=", ".join(operands), inputs=", ".join(inputs), **match.groupdict()
            )
    sys.exit(f"the emulator lacks this instruction: {template}")


def translate(text):
    text = re.sub(
        r"extern __shared__ (?:__attribute__\S+ )?(.+) (\w+)\[\];",
        r"auto \2 = (\1 *)emulator::shared_at(0, 0);",
        text,
    )
    text = text.replace("__shared__", "static thread_local")
    text = re.sub(r"(while \(.*\))\s+continue;", r"\1 emulator::pause();", text)
    pieces, done = [], 0
    for statement in re.finditer(r"\basm( volatile)?\s*\(", text):
        template, outputs, inputs, end = parse_asm(text, statement.end())
        pieces += [text[done : statement.start()], call_for(template, outputs, inputs)]
        done = end
    return "".join([*pieces, text[done:]])


if __name__ == "__main__":
    sys.stdout.write(translate(sys.stdin.read()))
