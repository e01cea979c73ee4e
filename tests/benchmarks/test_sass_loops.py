"""The loop finder behind the comparison with FlashInfer."""

from benchmarks.sass_loops import classify, loops

LISTING = """
.L_x_0:
        /*0000*/       LDG.E R2, [R4] ;
.L_x_1:
        /*0010*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
        /*0020*/  @!P0 BRA `(.L_x_3) ;
.L_x_4:
        /*0030*/       HGMMA.64x128x16.F32.BF16 R24, gdesc[UR8], R24 ;
        /*0040*/   @P1 BRA `(.L_x_2) ;
        /*0050*/       FSEL R24, R24, -INF , P2 ;
.L_x_2:
        /*0060*/       MUFU.EX2 R24, R24 ;
        /*0070*/   @P3 BRA `(.L_x_1) ;
        /*0080*/   @P4 BRA `(.L_x_0) ;
        /*0090*/       EXIT ;
.L_x_3:
        /*00a0*/       NANOSLEEP.SYNCS 0x989680 ;
        /*00b0*/       BRA `(.L_x_4) ;
"""


def test_an_iteration_leaves_out_the_mask_the_wait_and_the_outer_loop():
    assert loops(LISTING, "HGMMA") == [{"SYNCS": 1, "BRA": 3, "HGMMA": 1, "MUFU": 1}]
    assert loops(LISTING, "LDG") == [{"LDG": 1, "SYNCS": 1, "BRA": 4, "HGMMA": 1, "MUFU": 1}]
    assert loops(LISTING, "EXIT") == []


def test_classes():
    opcodes = ["HGMMA", "FFMA", "F2FP", "UTMALDG", "LDGSTS", "SYNCS", "R2UR"]
    assert " ".join(map(classify, opcodes)) == "matrix float convert memory memory sync integer"
