"""Triton functions by which a program waits for the launches ahead of it. The interpreter replaces them."""

OVERLAP_HELPERS = {
    "release_dependents": "def release_dependents():\n    tl.extra.cuda.gdc_launch_dependents()\n",
    "wait_for_launches": "def wait_for_launches():\n    tl.extra.cuda.gdc_wait()\n",
    "prefetch_to_l2": """def prefetch_to_l2(pointers):
    assembly: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(assembly, "=r,l", [pointers], tl.int32, False, 1)
""",
}
