"""The loop finder behind the comparison with FlashInfer."""

import pytest

from benchmarks.peer_latent import leader_and_follower
from benchmarks.sass_loops import classify, loops
from jaxattn.offline import KernelReport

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


FOLLOWER = """
.L_x_5:
        /*00c0*/       HGMMA.64x256x16.F32.BF16 R24, gdesc[UR8], R24 ;
        /*00d0*/       BRA `(.L_x_5) ;
"""


def test_both_warpgroups_of_an_mla_kernel_are_counted():
    def kernel(sass):
        return KernelReport("mla", 8, 0, 0, 0, (), sass)

    leader = LISTING.replace("MUFU.EX2 R24, R24 ;", "MUFU.EX2 R24, R24 ;\n/*0068*/ HGMMA.64x256x16.F32.BF16 R24 ;")
    assert leader_and_follower(kernel(leader + FOLLOWER)) == {"SYNCS": 1, "BRA": 4, "HGMMA": 3, "MUFU": 1}
    for alone in leader, FOLLOWER:
        with pytest.raises(RuntimeError, match="one loop with a softmax and one without"):
            leader_and_follower(kernel(alone))
