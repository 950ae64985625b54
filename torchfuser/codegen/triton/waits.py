"""Triton functions by which a program waits for the launches ahead of it, or for the other programs of its team."""

# The interpreter replaces these.
OVERLAP_HELPERS = {
    "release_dependents": "def release_dependents():\n    tl.extra.cuda.gdc_launch_dependents()\n",
    "wait_for_launches": "def wait_for_launches():\n    tl.extra.cuda.gdc_wait()\n",
    "prefetch_to_l2": """def prefetch_to_l2(pointers):
    assembly: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(assembly, "=r,l", [pointers], tl.int32, False, 1)
""",
}

# One thread does a scalar atomic. The first barrier puts the stores of all threads before its release, and the second
# puts their loads after its acquire. A counter only grows: nobody arrives again before all have arrived, so the value
# that an arrival finds tells which wait it is, and a program that reads the counter late still finds it high enough.
TEAM_HELPERS = {
    "wait_for_team": """def wait_for_team(counter, TEAM: tl.constexpr):
    tl.debug_barrier()
    arrived = tl.atomic_add(counter, 1, sem="release", scope="gpu")
    everyone = (arrived // TEAM + 1) * TEAM
    while arrived < everyone:
        pause(arrived)
        arrived = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    tl.debug_barrier()
""",
    "pause": "def pause(arrived):\n    pass\n",  # where the interpreter runs the other programs
}
