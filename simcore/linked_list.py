"""The FIFO queue of every engine: an intrusive doubly linked list, using its items' `before` and `after` indices."""

from typing import Any

from simcore.jit import NONE, jit_kernel

EMPTY_LIST = (NONE, NONE)  # the required initial value of a list


class LinkedList:
    """The indices of the first and last items of a list, or NONE if it is empty."""

    first: int
    last: int


@jit_kernel
def append_item(linked_list: LinkedList, items: Any, index: int) -> None:
    """Append `items[index]` to the list."""
    items[index].before, items[index].after = linked_list.last, NONE
    if linked_list.last == NONE:
        linked_list.first = index
    else:
        items[linked_list.last].after = index
    linked_list.last = index


@jit_kernel
def remove_item(linked_list: LinkedList, items: Any, item: Any) -> None:
    """Unlink `item` from the list. It keeps its own links, so an iteration can continue from it."""
    if item.before == NONE:
        linked_list.first = item.after
    else:
        items[item.before].after = item.after
    if item.after == NONE:
        linked_list.last = item.before
    else:
        items[item.after].before = item.before


@jit_kernel
def pop_first(linked_list: LinkedList, items: Any) -> int:
    """Unlink the first item of a non-empty list, and return its index."""
    index = linked_list.first
    remove_item(linked_list, items, items[index])
    return index
