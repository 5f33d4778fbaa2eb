import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.library import AliasInfo, SchemaError, define, parse_schema


def test_fields_of_a_schema():
    schema = parse_schema(
        "ns::name.out(Tensor(a!) out, Tensor[] xs, *, float alpha=1.0) -> Tensor(a!)"
    )
    assert (schema.name, schema.overload_name) == ("ns::name", "out")
    fields = [(item.name, item.type, item.default, item.kwarg_only) for item in schema.arguments]
    assert fields == [
        ("out", "Tensor", None, False),
        ("xs", "Tensor[]", None, False),
        ("alpha", "float", "1.0", True),
    ]
    written_info = AliasInfo({"a"}, {"a"}, is_write=True)
    assert [item.alias_info for item in schema.arguments] == [written_info, None, None]
    assert [(item.name, item.alias_info) for item in schema.returns] == [("", written_info)]


def parse_annotation(type_text):
    return parse_schema(f"f({type_text} x) -> Tensor").arguments[0].alias_info


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tensor(a)", AliasInfo({"a"}, {"a"})),
        ("Tensor(a! -> a|b)", AliasInfo({"a"}, {"a", "b"}, True)),
        ("Tensor(a -> *)", AliasInfo({"a"}, {"*"})),
        ("Tensor(a|*)", AliasInfo({"a", "*"}, {"a", "*"})),
        ("Tensor[](a!)", AliasInfo({"a"}, {"a"}, True)),
        ("Tensor(a!)[]", AliasInfo((), (), True, [AliasInfo({"a"}, {"a"}, True)])),
        ("Tensor(a!)?", AliasInfo({"a"}, {"a"}, True)),
        ("Tensor!", AliasInfo({"$0"}, (), True)),
        ("int(a)", AliasInfo({"a"}, {"a"})),
    ],
)
def test_annotations(text, expected):
    assert parse_annotation(text) == expected


def test_alias_info():
    info = parse_annotation("Tensor(a -> *)")
    assert (info.before_set, info.is_wildcard_before, info.is_wildcard_after) == ("a", False, True)
    assert len({info, parse_annotation("Tensor(a->*)"), parse_annotation("Tensor(a)")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.is_write = True
    with pytest.raises(ValueError, match="exactly one"):
        _ = parse_annotation("Tensor(a|b)").before_set


@pytest.mark.parametrize(
    "text",
    [
        "f() -> ()",
        'a::f(Tensor? x=None, int[2] pad=[0, 1], str s="a, \\"b)") -> (Tensor y, Tensor z)',
        "a::f(Dict(str, t) d, (int, float)[] pairs, ...) -> ...",
        "a::f(Tensor(a -> *) x) -> Tensor(a)[]",
        "a::f(Tensor(a!)[](b!) xs, Tensor?[] indices) -> ((int, int))",
    ],
)
def test_canonical_text_prints_unchanged(text):
    assert str(parse_schema(text)) == text


sets = st.sampled_from(["a", "b", "*", "b|a", "a | *"])
annotations = st.just("") | st.builds(
    "({}{}{})".format, sets, st.sampled_from(["", "!"]), st.just("") | sets.map(" -> {}".format)
)
suffixes = st.sampled_from(["", "?", "[]?", "?[]", "[3]"]) | annotations.map("[]{}".format)
types = st.builds("{}{}{}".format, st.sampled_from(["Tensor", "int"]), annotations, suffixes)


@given(st.lists(types | st.just("Tensor!"), max_size=4), st.lists(types, max_size=3))
def test_schema_prints_back_to_an_equal_one(arguments, returns):
    named = ", ".join(f"{text} x{i}" for i, text in enumerate(arguments))
    schema = parse_schema(f"ns::f({named}) -> ({', '.join(returns)})")
    assert parse_schema(str(schema)) == schema


@pytest.mark.parametrize(
    "marked_text",
    [
        "^",
        "f^ -> Tensor",
        "f(Tensor(^) x) -> Tensor",
        "f(Tensor(^!) x) -> Tensor",
        "f(Tensor?^(a!) x) -> Tensor",
        "f(Tensor^) -> Tensor",
        "f(Tensor x ^Tensor y) -> Tensor",
        "f(Tensor x) ^Tensor",
        "f(int x=^) -> Tensor",
        "f(Tensor x) -> Tensor y ^z",
    ],
)
def test_error_points_at_the_column(marked_text):
    with pytest.raises(SchemaError, match="at column") as caught:
        parse_schema(marked_text.replace("^ ", " ^").replace("^", ""))
    assert caught.value.column == marked_text.replace("^ ", " ^").index("^") + 1
    assert str(caught.value).splitlines()[-1] == " " * (caught.value.column + 1) + "^"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("f(Tensor x) -> Tensor(a!)", "matches no input"),
        ("f(int(a!) n) -> Tensor", "only tensors have buffers"),
        ("f(Tensor(a!) x) -> Tensor", "a result must return it"),
        ("f(Tensor(a!) x) -> (Tensor(a!), Tensor(a!))", "one to one"),
        ("f(Tensor(a!) x, Tensor(a!) y) -> Tensor(a!)", "one to one"),
        ("f(Tensor(a!)[] xs) -> Tensor(a!)", "both be lists"),
        ("f(Tensor x) -> int", "only tensors"),
        ("f(Tensor x, ...) -> Tensor", "no fixed types"),
    ],
)
def test_define_rejects_what_xla_cannot_implement(text, reason):
    with pytest.raises(ValueError, match=reason):
        define(text)
