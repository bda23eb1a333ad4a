"""The kernel descriptor's text, its limits and its feasible. None of this needs a GPU."""

import random
from dataclasses import fields, replace

import pytest

import plugdnn as dnn
from plugdnn.backend import pose
from plugdnn_cuda import KernelDesc, Task
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.descriptors.notation import Specialisation
from plugdnn_cuda.runtime.device import Hardware

F16 = "hw=sm_90a prop=fwd src=axb:f16 wei=any:f16 dst=axb:f16"
WGMMA = f"{F16} fma=wgmma iter=ic64oc128ow64 2d=tma"
MMA = f"{F16.replace('sm_90a', 'sm_80')} fma=mma iter=ic32oc64ow32 tg=ow2"
EVERY_FIELD = [
    "hw=sm_90a prop=bwd_d dims=3 src=axb:u8 wei=axcb:s4 dst=any:f16 bias=s32 z=bf16 fma=wgmma "
    "regs=128 iter=ic64oc32ow64 tg=ow2 teams=2 cluster=ow2 grid=ow,oc 2d=halo prefetch=x7 "
    "unroll=kh3kw3 spec=mb2kw3ph-1ic@32:default ext=out_b4,stream_k scales=wei_zp,dst_zp "
    "post_ops=clip,gelu,clip",
    f"{F16} fma=wgmma iter=ic64oc64ow64 blocks=2 loop_desc=ic,kw,kh,kd stream_k=1 2d=tma",
    f"{WGMMA} resident=1",
    WGMMA.replace("fwd", "bwd_d phases=4"),
    "hw=sm_80 prop=bwd_w dw=1 src=axb:f16 wei=any:f32 dst=axb:f16 fma=mma iter=ic64oc64ow32",
]


def conv(dtype="float16", channels=64, kernel=3, out_dtype=None, hardware=None, **keywords):
    x = dnn.Spec((2, channels, 14, 14), dtype, "NHWC")
    w = dnn.Spec((128, channels // keywords.get("groups", 1), kernel, kernel), dtype, "OHWI")
    problem, _ = pose("conv", x, w, padding=kernel // 2, out_dtype=out_dtype, **keywords)
    return Task(problem, hardware) if hardware else Task(problem)


def test_every_field_survives_printing():
    descs = [KernelDesc.parse(text) for text in EVERY_FIELD]
    assert [str(desc) for desc in descs] == EVERY_FIELD
    assert all(any(getattr(d, f.name) != f.default for d in descs) for f in fields(KernelDesc))
    assert all(KernelDesc.parse(str(desc)) == desc for desc in catalogue.descriptors())


@pytest.mark.parametrize("text", EVERY_FIELD)
def test_spelling_order_and_case_do_not_matter(text):
    pairs = [word.split("=") for word in reversed(text.split())]
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in pairs)
    for other in (flags, text.upper(), f"\t{text.replace(' ', '  ')}\r\n"):
        assert KernelDesc.parse(other) == KernelDesc.parse(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{WGMMA} simd=16", "no key 'simd'"),
        (f"{WGMMA} 2d=halo", "2d twice"),
        (F16, "lacks fma, iter"),
        (f"{WGMMA} tg=ow0", "tg must be any of ic, oc, ow"),
        (f"{WGMMA} spec=ic48ic@32", "ic48 breaks ic@32"),
        (f"{WGMMA} spec=kw0", "0 is not for kw"),
        (f"{WGMMA} post_ops=relu;exit", "post_ops must be one of"),
        (f"{WGMMA} regs=64", "64 accumulators do not fit 64 registers"),
        (f"{WGMMA} tg=ow4 teams=4", "do not fit a multiprocessor"),
        (f"{WGMMA} stream_k=1 teams=2", "stream_k takes one consumer"),
        (f"{WGMMA} phases=4", "phases share a launch: in bwd_d"),
        (WGMMA.replace("src=axb", "src=axb8").replace("tma", "box"), "aligned to 16 bytes"),
        (WGMMA.replace("ow64", "ow48"), "pixels in 64s"),
        (WGMMA.replace("ic64", "ic48"), "got 96 bytes"),
        (WGMMA.replace("sm_90a", "sm_80"), "wgmma needs hw=sm_90a"),
        (MMA.replace("fma=mma", "fma=dp4a"), "dp4a multiplies s8, u8; got f16"),
        (f"{MMA} prefetch=x32", "do not fit in shared memory"),
        (f"{WGMMA.replace('tma', 'halo')} unroll=kh8kw8", "do not fit in shared memory"),
    ],
)
def test_a_bad_descriptor_names_its_fault(text, cause):
    with pytest.raises(dnn.ArgumentError, match=cause):
        KernelDesc.parse(text)


def test_mangled_descriptors_raise_only_our_errors():
    rng, parsed = random.Random(0), 0
    pieces = [*"0123456789=:@,- '\"\\\0é", "ow", "ic", "oc", "99999", "--"]
    for _ in range(3000):
        text = rng.choice([*EVERY_FIELD, MMA])
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *pieces]) + text[at + rng.randint(0, 2) :]
        try:
            desc = KernelDesc.parse(text)
        except dnn.Error:
            continue
        parsed += 1
        assert KernelDesc.parse(str(desc)) == desc
    assert parsed > 20


def test_modes_become_values():
    task, desc = conv(), KernelDesc.parse(WGMMA)
    usual, whole = (
        task.fit(replace(desc, spec=Specialisation.parse(s))).spec for s in ("ic@32:default", "max")
    )
    assert str(usual) == "g1id1od1kd1sd1pd0dd0ic@32"
    assert dict(whole.values).items() >= {"mb": 2, "ic": 64, "oc": 128, "ph": 1, "ow": 14}.items()
    assert whole.mode == "none"
    assert str(Specialisation.parse("ic@32ic64")) == "ic64"


def test_can_fit_is_loose_and_matches_is_exact():
    desc, other = KernelDesc.parse(WGMMA), conv("bfloat16", activation="relu")
    assert conv().matches(desc)
    assert other.can_fit(desc) and not other.matches(desc)
    fitted = other.fit(desc)
    assert (fitted.src.type, fitted.post_ops, fitted.iter) == ("bf16", ("relu",), desc.iter)
    assert other.matches(fitted)
    assert conv().can_fit(KernelDesc.parse(MMA)) and not conv().matches(KernelDesc.parse(MMA))
    assert conv(out_dtype="float32").can_fit(KernelDesc.parse(f"{WGMMA} ext=out_b4"))


@pytest.mark.parametrize(
    ("text", "problem", "cause"),
    [
        (WGMMA, {"out_dtype": "float32"}, "lacks ext=out_b4"),
        (WGMMA, {"dtype": "int8"}, "src types the size of f16"),
        (WGMMA, {"hardware": Hardware((8, 9), 128, 100 << 10)}, "the GPU is sm_89"),
        (WGMMA, {"hardware": Hardware((12, 0), 170, 100 << 10)}, "wgmma needs hw=sm_90a"),
        (WGMMA, {"stride": 9}, "TMA takes strides up to 8"),
        (WGMMA.replace("fwd", "bwd_d"), {}, "the problem is fwd"),
        (WGMMA.replace("tma", "halo"), {"stride": 2}, "needs stride 1"),
        (f"{WGMMA} resident=1", {"channels": 512}, "bytes of shared memory"),
        (f"{WGMMA} spec=kw3", {"kernel": 5}, "specialised for kw3; got kw5"),
        (f"{WGMMA} spec=ic@32", {"channels": 48}, "ic in multiples of 32; got 48"),
        (f"{MMA.replace('ic32', 'ic64')} dw=1", {"groups": 2}, "is depthwise"),
    ],
)
def test_requirements_say_what_they_saw(text, problem, cause):
    assert cause in "; ".join(conv(**problem).objections(KernelDesc.parse(text)))
