"""The scanner finds faults in listings that have them, and only in those."""

import pytest

pytest.importorskip("triton")

from tests.triton_backend import machine_code  # noqa: E402

PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24"
LAST_PRODUCT = f"{PRODUCT}, gsb0"
REPEAT = "@P0 BRA `(.L_x_0)"


def wait(running):
    return f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}"


def parse(*lines):
    return machine_code.parse(
        "\n".join(
            line if line.endswith(":") else f"  /*{16 * place:04x}*/  {line} ;"
            for place, line in enumerate(lines)
        )
    )


@pytest.mark.parametrize(
    ("write", "running", "is_race"),
    [
        ("F2FP.BF16.F32.PACK_AB R11, R1, R2", 1, True),
        ("F2FP.BF16.F32.PACK_AB R11, R1, R2", 0, False),
        ("F2FP.BF16.F32.PACK_AB R12, R8, R9", 1, False),
        ("LDSM.16.M88.4 R5, [R0]", 1, True),
        ("LDSM.16.M88.4 R4, [R0]", 1, False),
        ("@!P1 IMAD.WIDE R7, R1, R2, R4", 1, True),
        ("SHFL.BFLY PT, R8, R1, 0x1, 0x1f", 1, True),
        ("STS.128 [R8], R8", 1, False),
    ],
)
def test_a_write_in_the_next_turn_of_a_loop(write, running, is_race):
    code = parse(".L_x_0:", write, LAST_PRODUCT, wait(running), REPEAT, wait(0), "EXIT")
    assert machine_code.register_races(code) == code[:is_race]


def test_a_wait_that_a_branch_can_skip_does_not_count():
    def races(*branch):
        code = parse(LAST_PRODUCT, *branch, wait(0), ".L_x_0:", "MOV R8, RZ", "EXIT")
        return machine_code.register_races(code)

    assert races(REPEAT)
    assert not races()


def test_serialised_products():
    assert machine_code.is_serialised(parse(LAST_PRODUCT, wait(0), LAST_PRODUCT, wait(0)))
    assert not machine_code.is_serialised(parse(PRODUCT, LAST_PRODUCT, wait(0)))


def test_a_loop_with_two_paths():
    code = parse(
        *(".L_x_0:", "@P1 BRA `(.L_x_1)", "NOP", "BRA `(.L_x_2)"),
        *(".L_x_1:", "NOP", "NOP", "NOP", ".L_x_2:", LAST_PRODUCT, REPEAT, "EXIT"),
    )
    assert machine_code.product_loop_lengths(code) == (5, 6)
