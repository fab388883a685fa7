"""Mixers that carry a state of fixed size from token to token, in place of attention."""

from typing import Literal

from regard.errors import RegardError
from regard.spec.model import Mixer, Role
from regard.spec.part import Size


class Recurrent(Mixer):
    """An Elman RNN, a GRU or an LSTM. In an encoder there are two, and one reads backward."""

    cell: Literal["rnn", "gru", "lstm"]
    hidden: Size


class StateSpace(Mixer):
    """Mamba's selective state-space layer (Gu and Dao, 2023)."""

    hidden: Size  # channels, usually twice the model's width
    state: Size = 16  # numbers for each channel
    convolution: Size = 4  # tokens that it spans
    rank: Size | None = None  # of the projection that gives the step sizes; by default a sixteenth of the width

    def check_role(self, role: Role) -> None:
        if role != "decoder":
            raise RegardError("A state-space layer reads in one direction only, so it belongs in a decoder.")
