import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import steps_of
from tilepipe.ops.cuda_tokens import code_hash

TOKENS = ["return", "a", "+", "++", "b", "*", "1'000", "-", "1.5e-3f", "'\"'", '"// text"', ";"]
GAPS = [" ", "\t", "\r\n", " \\\n", "/* it's \n # */", ' // a "note\n']


@given(st.lists(st.sampled_from(GAPS), min_size=len(TOKENS), max_size=len(TOKENS)))
def test_comments_and_spacing_do_not_count(gaps):
    assert code_hash("".join(map(str.__add__, TOKENS, gaps))) == code_hash(" ".join(TOKENS))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a + ++b", "a++ + b"),
        ('"a // b"', '"a // c"'),
        ('R"x(" /* a */ )x"', 'R"x(" /* b */ )x"'),
        ("' '", "'\t'"),
        ("#define F(x) y", "#define F (x) y"),
        ("#define N 1\n+ 2", "#define N 1 + 2"),
        ("// a \\\nb", "// a\nb"),
        ("__LINE__", "\n__LINE__"),
    ],
)
def test_what_the_compiler_sees_counts(one, other):
    assert code_hash(one) != code_hash(other)


def test_a_cuda_step_records_its_code_apart_from_its_text(tmp_path):
    def record(body):
        (tmp_path / "f.cu").write_text(f"__device__ Pixel f(const Window& window) {{ {body} }}")
        return steps_of({"filter": f"{tmp_path / 'f.cu'}:f", "size": 3}, np.dtype("u1"))[0].to_json()

    plain, commented, changed = map(record, ["return 1;", "return /* one */ 1 ;", "return 2;"])
    assert plain["trace"] == commented["trace"] != changed["trace"]
    assert plain["source"] != commented["source"]
