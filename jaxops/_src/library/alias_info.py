"""The alias annotation of one schema argument or result."""

from dataclasses import dataclass

WILDCARD = "*"


@dataclass(frozen=True)
class AliasInfo:
    """The alias annotation of an argument or a result. Values in the same set may share memory.

    For example, `Tensor(a! -> a|b)` is in the set `a`, is written, and is also in `b` afterwards.

    Attributes:
        before_sets: The sets that the value is in before the call; `"*"` is the wildcard.
        after_sets: The sets that it is in afterwards.
        is_write: Whether the operator writes to the value.
        contained_types: For a list, one annotation that describes its elements.

    Examples:
        >>> from jaxops.library import parse_schema
        >>> info = parse_schema("f(Tensor(a! -> a|b) x) -> Tensor(a!)").arguments[0].alias_info
        >>> info.before_set, sorted(info.after_sets), info.is_write
        ('a', ['a', 'b'], True)
    """

    before_sets: frozenset[str] = frozenset()
    after_sets: frozenset[str] = frozenset()
    is_write: bool = False
    contained_types: tuple[AliasInfo, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "before_sets", frozenset(self.before_sets))
        object.__setattr__(self, "after_sets", frozenset(self.after_sets))
        object.__setattr__(self, "contained_types", tuple(self.contained_types))

    @property
    def before_set(self) -> str:
        """The only item of `before_sets`. Raises `ValueError` if there is not exactly one."""
        if len(self.before_sets) != 1:
            raise ValueError(
                f"expected exactly one set in before_sets, got {sorted(self.before_sets)}"
            )
        (name,) = self.before_sets
        return name

    @property
    def is_wildcard_before(self) -> bool:
        """Whether `before_sets` contains the wildcard."""
        return WILDCARD in self.before_sets

    @property
    def is_wildcard_after(self) -> bool:
        """Whether `after_sets` contains the wildcard."""
        return WILDCARD in self.after_sets

    @property
    def nested_sets(self) -> frozenset[str]:
        """The sets that the value or its elements are in before the call."""
        return self.before_sets.union(*(inner.nested_sets for inner in self.contained_types))

    def __str__(self) -> str:
        """The annotation as it follows a type, without those of the elements."""
        if not self.before_sets:
            return ""
        after = (
            "" if self.after_sets == self.before_sets else f" -> {_format_sets(self.after_sets)}"
        )
        return f"({_format_sets(self.before_sets)}{'!' * self.is_write}{after})"


def _format_sets(sets: frozenset[str]) -> str:
    return "|".join(sorted(sets, key=lambda name: (name == WILDCARD, name)))
