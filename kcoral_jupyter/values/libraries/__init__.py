"""The codecs for other libraries' types, one module for each family.

`registry` names these codecs by text, and imports one when it first meets such a type. So a module
here may import its library at the top, and a notebook that lacks the library never loads it.

A torch tensor is pickled in `tensors` and its memory in `storages`, a NumPy array in `arrays`.
"""
