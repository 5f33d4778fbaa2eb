import pathlib
import pickle
import threading
import traceback
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops import COO
from jaxops._src.ops.spmm import spmm_op
from jaxops.library import (
    DispatchKey,
    DispatchKeyExtractor,
    DispatchKeySet,
    MissingKernelError,
    define,
    exclude,
    include,
    parse_schema,
    register_layout_key,
)
from tests.support.matrices import make_example_csr, to_float32
from tests.support.programs import find_handler_calls, get_compiled_text

BACKENDS = DispatchKeySet("CUDA", "CPU", "Reference")
SCHEMA = parse_schema("f(Tensor x, int n, Tensor?[] xs, Tensor? y) -> Tensor")


def make_argument(*keys):
    return SimpleNamespace(dispatch_keys=DispatchKeySet(*keys))


def test_key_sets():
    keys = DispatchKeySet("CPU", DispatchKey.Sharded, "SparseCsr")
    assert [key.name for key in keys] == ["Sharded", "SparseCsr", "CPU"]
    assert keys.highest is DispatchKey.Sharded
    assert keys.below("SparseCsr") == DispatchKeySet("CPU")
    with pytest.raises(ValueError, match="'cpu' is not a dispatch key"):
        DispatchKeySet("cpu")


def test_extractor_reads_tensor_arguments_only():
    arguments = [
        make_argument("SparseCoo"),
        make_argument("SparseCsr"),
        [None, make_argument("Sharded")],
        None,
    ]
    keys = DispatchKeyExtractor.make(SCHEMA).get_dispatch_key_set(arguments)
    assert keys == BACKENDS | ["SparseCoo", "Sharded"]


def test_exclusion_overrides_inclusion():
    extractor = DispatchKeyExtractor.make(SCHEMA)
    with exclude("Sharded", "CPU"), include("Sharded", "SparseCoo"):
        assert extractor.get_dispatch_key_set([]) == (BACKENDS | ["SparseCoo"]) - ["CPU"]
    assert extractor.get_dispatch_key_set([]) == BACKENDS


def test_masks_persist_when_the_schema_is_replaced():
    extractor, arguments = DispatchKeyExtractor.make_uninitialized(), [make_argument("SparseCsr")]
    extractor.set_operator_has_fallthrough_for_key("CUDA", True)
    masked = BACKENDS - ["CUDA"]
    assert extractor.get_dispatch_key_set(arguments) == masked
    extractor.register_schema(SCHEMA)
    extractor.check_invariants(SCHEMA)
    assert extractor.get_dispatch_key_set(arguments) == masked | ["SparseCsr"]
    with pytest.raises(ValueError, match="deregister"):
        extractor.register_schema(SCHEMA)
    with pytest.raises(AssertionError, match="does not match"):
        extractor.check_invariants(parse_schema("f(int n, Tensor x) -> Tensor"))
    extractor.deregister_schema()
    assert extractor.get_dispatch_key_set(arguments) == masked


def test_fallthrough_on_one_backend():
    extractor = DispatchKeyExtractor.make(SCHEMA)
    extractor.set_operator_has_fallthrough_for_key("Sharded", True)
    extractor.set_operator_has_fallthrough_for_key("Reference", True, backend="CUDA")
    layouts = ", ".join(map(str, DispatchKeySet(*DispatchKey) - BACKENDS - ["Sharded"]))
    assert extractor.dump_state().splitlines() == [
        "tensor arguments: [0, 2, 3]",
        f"shared mask: {{{layouts}, CUDA, CPU, Reference}}",
        f"CUDA mask: {{{layouts}, CUDA}}",
        f"CPU mask: {{{layouts}, CPU, Reference}}",
        f"Reference mask: {{{layouts}, Reference}}",
    ]
    extractor.set_operator_has_fallthrough_for_key("Reference", False)
    assert extractor.get_dispatch_key_set([], "CUDA") == DispatchKeySet("CUDA", "Reference")


@pytest.fixture
def op():
    """A linear operator whose factor identifies the kernel that ran."""
    op = define("test::which(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("Reference", lambda x: 2 * x)
    op.register_kernel("CPU", lambda x: 3 * x)
    op.register_jvp(lambda tangents, result, x: op(tangents["x"]))
    op.register_transpose(lambda cotangent, linear_names, x: {"x": op(cotangent)})
    return op


def test_scope_is_part_of_the_cache_key(op):
    compiled = jax.jit(op)
    assert compiled(1.0) == 3
    with exclude("CPU"):
        assert compiled(1.0) == op(1.0) == 2
    assert compiled(1.0) == op(1.0) == 3


def test_scope_inside_a_function_holds_in_its_derivatives(op):
    def call_both_kernels(x):
        with exclude("CPU"):
            reference = op(x)
        return reference + 10 * op(x)

    for function in (
        call_both_kernels,
        jax.jit(call_both_kernels),
        jax.grad(call_both_kernels),
        jax.jit(jax.jacfwd(call_both_kernels)),
    ):
        assert function(1.0) == 32
    assert jax.vmap(jax.grad(jax.jit(call_both_kernels)))(jnp.ones(2)).tolist() == [32, 32]


def test_scope_is_thread_local(op):
    results = []
    with exclude("CPU"):
        thread = threading.Thread(target=lambda: results.append(op(1.0)))
        thread.start()
        thread.join()
        results.append(op(1.0))
    assert results == [3, 2]


def test_kernels_redispatch_to_lower_keys(op):
    op.register_kernel("SparseCsr", lambda x: op.redispatch(x) + 100)
    op.register_kernel("CPU", lambda x: op.redispatch(x) + 10)
    with include("SparseCsr"):
        assert op(1.0) == 112
    assert op(1.0) == 12
    with pytest.raises(RuntimeError, match="only its own kernels"):
        op.redispatch(1.0)


def test_new_kernel_replaces_one_that_was_compiled(op):
    compiled = jax.jit(op)
    assert compiled(1.0) == 3
    op.register_kernel("CPU", lambda x: 4 * x)
    assert compiled(1.0) == 4


def test_missing_kernel_names_operator_keys_and_kernels(op):
    with pytest.raises(MissingKernelError, match=r"test::which .*SparseCsr.* {CPU, Reference}"):
        op(make_example_csr())
    with exclude("CPU", "Reference"), pytest.raises(MissingKernelError):
        op(1.0)


def test_explain_lists_the_kernels():
    def get_steps(a):
        return [
            line.split(":")[0].strip()
            for line in spmm_op.explain(a, to_float32([[1], [1]])).split("\n")
        ]

    with exclude("CPU", "CUDA"):
        assert get_steps(make_example_csr().tocoo())[1:] == ["keys", "SparseCoo", "Reference"]
    assert get_steps(make_example_csr())[2] == "SparseCsr"
    assert "FFI handler jaxops.spmm" in spmm_op.explain(make_example_csr(), to_float32([[1], [1]]))


def test_excluding_the_backend_reaches_built_in_gradients():
    gradient = jax.grad(lambda x: ((make_example_csr() @ x) ** 2).sum())
    assert find_handler_calls(gradient, to_float32([1, 1])) == ["spmm", "spmm"]
    with exclude("CPU"):
        assert find_handler_calls(gradient, to_float32([1, 1])) == []


def test_compiled_product_is_one_call_and_nothing_else():
    a = COO(to_float32([1]), [0], [0], (2, 2))
    entry = get_compiled_text(lambda a, x: a @ x, a, to_float32([[1, 2], [3, 4]])).split("ENTRY")[1]
    # An operand that is absent is passed as an empty constant.
    lines = (line for line in entry.splitlines() if " = " in line and "constant({})" not in line)
    (instruction,) = (line for line in lines if " parameter(" not in line)
    assert 'custom_call_target="jaxops.spmm"' in instruction


def test_layout_key_applies_to_an_operator_that_is_already_defined(op):
    key = register_layout_key("TestLayout")
    assert key is DispatchKey.TestLayout is register_layout_key("TestLayout")
    assert pickle.loads(pickle.dumps(key)) is key
    argument = SimpleNamespace(dispatch_keys=DispatchKeySet("TestLayout"), value=1.0)
    with pytest.raises(MissingKernelError, match="TestLayout"):
        op(argument)
    op.register_kernel("TestLayout", lambda x: op.redispatch(x.value) + 100)
    assert op(argument) == 103


def test_layout_above_sharded_defaults_to_the_kernel_for_sharded(op):
    register_layout_key("Upper", above="Sharded")
    compiled = jax.jit(lambda: op(make_argument("Upper", "Sharded")))
    with pytest.raises(MissingKernelError):
        compiled()
    op.register_kernel("Sharded", lambda x: 1)
    assert compiled() == 1
    op.register_kernel("Upper", lambda x: 2)
    assert compiled() == 2


def test_layout_key_ranks_below_sharded_or_above_a_given_key():
    lower, upper = register_layout_key("Lower"), register_layout_key("Upper", above="Sharded")
    keys = [upper, DispatchKey.Sharded, lower, DispatchKey.SparseCsr, DispatchKey.CUDA]
    assert list(DispatchKeySet(*keys)) == keys


@pytest.mark.parametrize(
    ("name", "above", "message"),
    [
        ("CPU", None, "to differ from the built-in keys, got 'CPU'"),
        ("two words", None, "capitalized identifier, got 'two words'"),
        ("Rejected", "CPU", "Sharded or a layout key, got CPU"),
        ("Rejected", "Unknown", "'Unknown' is not a dispatch key"),
        ("SparseCsr", "Sharded", "expected above=None, got Sharded"),
    ],
)
def test_invalid_layout_key_is_rejected(name, above, message):
    with pytest.raises(ValueError, match=message):
        register_layout_key(name, above=above)
    assert not hasattr(DispatchKey, "Rejected")


@pytest.mark.cpu_kernels
def test_product_reaches_ffi_call_in_at_most_14_frames(monkeypatch):
    package_directory = pathlib.Path(jaxops.__file__).parent
    stacks = {}

    def record_stack(stage, owner, name):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            stacks[stage] = [
                (frame.filename, frame.lineno, frame.name)
                for frame in traceback.extract_stack()
                if pathlib.Path(frame.filename).is_relative_to(package_directory)
            ]
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    a = make_example_csr()
    record_stack("tracing", spmm_op.primitive._primitive, "bind")
    record_stack("lowering", jax.ffi, "ffi_call")
    a @ jnp.ones((2, 41), "float32")  # No other test compiles this width.
    # The entry point's frames are on both stacks.
    frames = stacks["tracing"] + [x for x in stacks["lowering"] if x not in stacks["tracing"]]
    assert len(frames) <= 14, frames


def test_abstract_eval_runs_once_for_each_call(get_capsule):
    op = define("test::counted(Tensor(a!) x, float amount=2) -> Tensor(a!)")
    shapes = []
    op.register_abstract_eval(lambda x, amount: shapes.append(x.shape) or x)
    op.register_handler("CPU", get_capsule("add_in_place"))
    assert jax.jit(op)(to_float32([1])).tolist() == [3]
    assert shapes == [(1,)]
