"""The names of GGML's type numbers."""

from gguf import GGMLQuantizationType

# Those of llama.cpp, whose newest are not in the `gguf` package yet.
TYPE_NAMES = {type.value: type.name for type in GGMLQuantizationType} | {42: "Q2_0", 43: "F8_E4M3"}

_IK_NAMES = {
    133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 151: "Q8_KV", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT",
    155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL", 158: "IQ1_KT",
}  # fmt: skip
_IK_REPACKED = 200  # ik_llama.cpp adds this to the number of a type whose rows it has interleaved
_IK_EIGHT_ROWS = ("Q4_0", "Q8_0", "IQ4_XS", "Q8_KV")  # the others have four


def foreign_type_name(code: int) -> str:
    """For a number that is not in TYPE_NAMES."""
    if code in _IK_NAMES:
        return f"{_IK_NAMES[code]} (ik_llama.cpp's own)"
    if plain := (TYPE_NAMES | _IK_NAMES).get(code - _IK_REPACKED):
        rows = 16 if plain == "BF16" else 8 if plain in _IK_EIGHT_ROWS else 4
        return f"{plain}_R{rows} (ik_llama.cpp's own)"
    return f"unknown GGML type {code}"
