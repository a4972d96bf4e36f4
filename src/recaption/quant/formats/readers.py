"""The reader of each format."""

from recaption.quant.formats.own import OwnReader
from recaption.quant.formats.reader import Tensors, WeightReader
from recaption.quant.formats.recognise import Format, Quantization

_READERS: dict[Format, type[WeightReader]] = {Format.OWN: OwnReader}


def open_reader(tensors: Tensors, stored: Quantization) -> WeightReader:
    return _READERS[stored.format](tensors, stored)
