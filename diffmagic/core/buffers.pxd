cimport cython


@cython.final
cdef class Buffer:
    cdef public object array, flat, root

    cpdef tuple at(self, object path, object like)
