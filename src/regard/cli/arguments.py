"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

PrecisionName = Literal["float32", "bfloat16", "int8", "int4"]

ModelName = Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")]
InputFile = Annotated[
    Path | None, Argument(metavar="[FILE]", readable=False, help="Perhaps gzipped. By default, standard input.")
]
InputFiles = Annotated[
    list[Path] | None,
    Argument(
        metavar="[FILE | IMAGE...]",
        readable=False,
        help="Lines of text, or images and folders of them. By default, standard input has the lines or the paths.",
    ),
]
Pairs = Annotated[bool, Option("--pairs", help="Each line is two texts with a tab between.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut long lines, in place of covering them in windows.")]
Encoding = Annotated[str | None, Option(help="Of the input. By default it is detected.")]
Precision = Annotated[
    PrecisionName | None, Option(help="The number format.", show_default="float32, or as it was saved")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")]
Threads = Annotated[int | None, Option(help="By default, as many as this process may use.")]
Json = Annotated[bool, Option("--json", help="Write JSON, one object on each line.")]

Source = Annotated[str | None, Option("--from", help="The source language, such as en.")]
Target = Annotated[str | None, Option("--to", help="The target language, such as de.")]

Template = Annotated[str | None, Option(help="Makes a sentence of each label, which stands where it has {}.")]
Language = Annotated[str | None, Option("--language", "--from", help="Such as en. By default it is detected.")]

Beams = Annotated[int | None, Option(help="Beam width. 1 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens to write.")]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token, and more samples more freely.")]
TopK = Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that make up this share.")]
MinP = Annotated[float | None, Option(help="Sample from tokens with this share of the top one's probability.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, tokens already seen become less likely.")]
Speculate = Annotated[int | None, Option(help="Guess this many tokens a step from earlier text. Changes no output.")]


def input_path(file: Path | None) -> Path | None:
    return None if str(file) == "-" else file
