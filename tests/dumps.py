"""Reads a dump in which every line must be a record."""

from weir_protocol.dump import read_numbered


def read_records(path):
    def refuse(error):
        raise error

    return (record for _, record in read_numbered(path, refuse))
