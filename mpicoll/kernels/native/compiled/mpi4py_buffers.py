"""mpi4py's usual buffer specifications, as flat arrays. `mpi.buffers` reads all the others.

A function that fails may leave an error set. `kept` is a `Words` with the references to release.
"""

from ..mpi4py_calls import DTYPE, ITEMSIZE, Reader, Spec, Words
from .language import compiled, external, on_stack
from .machine import copy, load, store
from .objects import (
    attribute,
    call_pointer,
    dtype_of,
    field,
    get,
    get_by_number,
    index_of,
    item,
    item_count,
    item_of,
    ndim_of,
    new_from_descr,
    new_list,
    set_item,
    shape_of,
    size_of,
)
from .python_api import (
    call_with,
    data_of,
    decref,
    from_integer,
    give,
    is_dense,
    is_writeable,
    length_of,
    to_integer,
    type_of,
)

NEW = -1
_LARGEST_FACTOR = 1 << 40
new_words = on_stack(Words)
_tuple_of = external("PySequence_Tuple", 1)


@compiled
def keep(kept: int, value: int) -> int:
    """Takes over `value`, which may be 0."""
    if value != 0:
        store(kept, 0, load(kept, 0) + 1)
        store(kept, load(kept, 0), value)
    return value


@compiled
def handle_of(reader: Reader, value: int) -> int:
    return load(value + reader.handle_offset, 0) & reader.handle_mask


@compiled
def _is_sequence(reader: Reader, value: int) -> bool:
    return type_of(value) == reader.list or type_of(value) == reader.tuple


@compiled
def _element_of(reader: Reader, datatype: int) -> int:
    """Its row, 0 if it is for MPI, or None if it is no datatype."""
    if type_of(datatype) != reader.datatype_type:
        return reader.none
    handle = handle_of(reader, datatype)
    if handle != reader.last_datatype:
        reader.last_datatype, reader.its_element = handle, get_by_number(reader.datatypes, handle)
    return reader.its_element


@compiled
def _read_datatype(reader: Reader, kept: int, buffer: Spec, datatype: int) -> bool:
    if reader.has_types:
        if not _is_sequence(reader, datatype) or size_of(datatype) != reader.size:
            return False
        buffer.datatypes, buffer.element = keep(kept, _tuple_of(datatype)), reader.byte
        for peer in range(reader.size if buffer.datatypes else 0):
            element = _element_of(reader, field(buffer.datatypes, peer))
            if element == 0 or element == reader.none:
                buffer.is_derived = element == 0
                return False
        return buffer.datatypes != 0
    if type_of(datatype) == reader.text:
        buffer.element = get(reader.codes, datatype)
        return buffer.element != 0
    if datatype == reader.none:
        return True
    buffer.element = _element_of(reader, datatype)
    buffer.is_derived = buffer.element == 0
    return buffer.element != 0 and buffer.element != reader.none


@compiled
def unpack(reader: Reader, kept: int, buffer: Spec, spec: int) -> bool:
    """Take `spec` apart. Returns False only with an error."""
    buffer.array, buffer.count, buffer.displacement = spec, reader.none, reader.none
    if not _is_sequence(reader, spec):
        buffer.is_known = 1
        return True
    fields = keep(kept, _tuple_of(spec))
    if fields == 0 or not 2 <= item_count(fields) <= 4:
        return fields != 0
    length = item_count(fields)
    buffer.array, datatype = field(fields, 0), field(fields, length - 1)
    is_type = type_of(datatype) == reader.datatype_type or type_of(datatype) == reader.text
    if length == 2 and not (is_type or reader.has_types):
        buffer.count, datatype = datatype, reader.none
    elif length > 2:
        buffer.count = field(fields, 1)
    buffer.is_known = _read_datatype(reader, kept, buffer, datatype)
    if length == 4:
        buffer.displacement = field(fields, 2)
    elif type_of(buffer.count) == reader.tuple:
        pair = buffer.count
        if item_count(pair) == 2:
            buffer.count, buffer.displacement = field(pair, 0), field(pair, 1)
        else:
            buffer.is_known = 0
    return True


@compiled
def _view(reader: Reader, kept: int, buffer: Spec, is_written: bool) -> bool:
    """Find the array, and how many elements of the datatype it holds."""
    array = buffer.array
    if type_of(array) != reader.ndarray:
        viewer = get(reader.viewers, type_of(array))
        array = buffer.array = keep(kept, call_with(viewer, array)) if viewer else 0
    if array == 0 or array == reader.none:
        return False
    if not is_dense(array) or (is_written and not is_writeable(array)):
        return False
    stored = reader.last_element
    if stored == 0 or field(stored, DTYPE) != dtype_of(array):
        stored = reader.last_element = get(reader.elements, dtype_of(array))
    if buffer.element == 0:
        if stored == 0:
            return False
        buffer.element = stored
    buffer.itemsize = to_integer(field(buffer.element, ITEMSIZE))
    if buffer.element == stored:
        buffer.length = 1
        for axis in range(ndim_of(array)):
            buffer.length *= load(shape_of(array), axis)
        return True
    size = keep(kept, attribute(array, reader.nbytes))
    if size == 0:
        return False
    nbytes = to_integer(size)
    buffer.length = nbytes // buffer.itemsize
    return nbytes % buffer.itemsize == 0


@compiled
def _has_one_each(reader: Reader, values: int) -> bool:
    if _is_sequence(reader, values) or type_of(values) == reader.ndarray:
        return size_of(values) == reader.size
    is_single = values == reader.none or type_of(values) == type_of(reader.zero)
    return is_single and not reader.has_types


@compiled
def _integer_at(reader: Reader, values: int, peer: int, times: int, usual: int) -> int:
    """None stands for `usual`, and a single integer for so many `times` itself. Negative if bad."""
    if values == reader.none:
        return usual
    if type_of(values) == type_of(reader.zero):
        number = index_of(values, 0)
        return number * times if 0 <= number < _LARGEST_FACTOR else -1
    value = item_of(values, peer)
    number = -1 if value == 0 else index_of(value, 0)
    decref(value)
    return number


@compiled
def _set_number(numbers: int, index: int, value: int) -> bool:
    number = from_integer(value)
    return number != 0 and set_item(numbers, index, number) & 1 == 0


@compiled
def cut(reader: Reader, kept: int, buffer: Spec, counts: int, starts: int) -> bool:
    """Narrow it to uneven blocks."""
    if not (_has_one_each(reader, counts) and _has_one_each(reader, starts)):
        return False
    share, extra = buffer.length // reader.size, buffer.length % reader.size
    buffer.counts = keep(kept, new_list(reader.size))
    places = 0 if starts == reader.none else keep(kept, new_list(reader.size))
    if buffer.counts == 0 or (places == 0 and starts != reader.none):
        return False
    first = total = 0
    for peer in range(reader.size):
        count = _integer_at(reader, counts, peer, 1, share + (peer < extra))
        if reader.has_types and 0 < count <= buffer.length:
            count *= to_integer(field(_element_of(reader, field(buffer.datatypes, peer)), ITEMSIZE))
        start = _integer_at(reader, starts, peer, peer, total) if count >= 0 else -1
        if not (0 <= start <= buffer.length and count <= buffer.length - start):
            return False
        if not _set_number(buffer.counts, peer, count):
            return False
        if places and not _set_number(places, peer, start):
            return False
        if peer == 0:
            first = start
        elif start != first + total:
            buffer.places = places
        if peer == reader.rank:
            buffer.own_start, buffer.own_length = buffer.start + start, count
        total += count
    buffer.start, buffer.length = buffer.start + first, total
    return True


@compiled
def copy_blocks(reader: Reader, buffer: Spec, joined: int, is_packing: bool) -> None:
    """Between the `places` of `buffer` and the array `joined`."""
    packed = data_of(joined)
    for peer in range(reader.size):
        block = data_of(buffer.array) + to_integer(item(buffer.places, peer)) * buffer.itemsize
        nbytes = to_integer(item(buffer.counts, peer)) * buffer.itemsize
        copy(packed if is_packing else block, block if is_packing else packed, nbytes)
        packed += nbytes


@compiled
def locate(reader: Reader, kept: int, buffer: Spec, has_blocks: bool, is_written: bool) -> bool:
    """Find the elements that an unpacked buffer names."""
    if not (buffer.is_known and _view(reader, kept, buffer, is_written)):
        return False
    buffer.room = buffer.length * buffer.itemsize
    if has_blocks and reader.uneven:
        return cut(reader, kept, buffer, buffer.count, buffer.displacement)
    blocks = reader.size if has_blocks else 1
    if buffer.displacement != reader.none:
        buffer.start = index_of(buffer.displacement, 0)
        if not 0 <= buffer.start <= buffer.length:
            return False
        buffer.length -= buffer.start
    each = buffer.length // blocks
    if buffer.count != reader.none:
        count = index_of(buffer.count, 0)
        if not 0 <= count <= each:
            return False
        each, buffer.length = count, count * blocks
    buffer.own_start = buffer.start + (reader.rank * each if has_blocks else 0)
    buffer.own_length = each
    return each * blocks == buffer.length


@compiled
def flat(reader: Reader, kept: int, buffer: Spec, start: int, length: int) -> int:
    """So many of its elements as a vector, or 0. From NEW, they are an empty one's."""
    array, dtype = buffer.array, field(buffer.element, DTYPE)
    is_whole = ndim_of(array) == 1 and dtype_of(array) == dtype and length_of(array) == length
    if is_whole and start == 0:
        return array
    shape, data = new_words(), 0 if start == NEW else data_of(array) + start * buffer.itemsize
    store(shape, 0, length)
    view = new_from_descr(reader.new_array, reader.ndarray, give(dtype), 1, shape, 0, data)
    if view != 0 and start != NEW:
        call_pointer(reader.set_base, view, give(array))
    return keep(kept, view)
