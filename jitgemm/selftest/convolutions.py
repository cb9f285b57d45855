"""The self-test's convolutions: which to run, and their exact results."""

from dataclasses import replace
from itertools import product
from math import prod
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgemm.arrays.array import Array
from jitgemm.selftest.cases import CASES_PER_KERNEL, Case, Placement, Subject
from jitgemm.spec.formats import DTYPES, FORMATS
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import Problem, geometry_fields
from jitgemm.spec.window import Window

_MOST_PRODUCTS = 20_000_000  # since the reference is computed on the host


def random_convolution(random: Random) -> Problem:
    def both(*choices: int) -> tuple[int, int]:
        return random.choice(choices), random.choice(choices)

    dtype = random.choice([name for name, format in FORMATS.items() if format.convolves])
    channels = random.choice((1, 3, 6, 8, 16, 20, 32, 64, 64, 72, 128))
    window = Window(channels, both(1, 2, 3, 3, 5), both(1, 1, 2, 3), both(0, 1, 1, 3), both(1, 1, 1, 2))
    return Problem(
        1,
        random.choice((3, 16, 24, 64, 72, 136)),
        window.taps * channels,
        dtype,
        tf32=random.random() < 0.8,
        out_dtype=random.choice((dtype, *FORMATS[dtype].results)),
        bias_dtype=random.choice((None, dtype)),
        c_dtype=random.choice((None, None, dtype)),
        activation=random.choice((None, "relu")),
        **geometry_fields(window, window.span),
    )


def convolution_cases(subject: Subject, random: Random) -> list[Case]:
    """One kernel on several batches of several sizes."""
    problem, window = subject.problem, subject.problem.convolution
    assert window
    cases: list[Case] = []
    while len(cases) < CASES_PER_KERNEL:
        least = (max(1, span - 2 * padding) for span, padding in zip(window.span, window.padding, strict=True))
        height, width = (side + random.choice((0, random.randrange(8), random.randrange(48))) for side in least)
        m = random.randint(1, 3) * prod(window.results((height, width)))
        if m <= max(200, _MOST_PRODUCTS // (problem.n * problem.k)):
            cases.append(
                convolution_case(subject._replace(problem=replace(problem, m=m, image=(height, width))), random)
            )
    return cases


def convolution_case(subject: Subject, random: Random) -> Case:
    """`a` is placed along (line, pixel, channel), with the images' lines one after another."""
    problem, window = subject.problem, subject.problem.convolution
    assert window
    assert problem.image

    def spaced(length: int, dtype: str) -> int:
        return length + random.choice((0, 0, FULL_ALIGNMENT // DTYPES[dtype].bytes))

    pixel = spaced(window.channels, problem.dtype)
    return Case(
        problem,
        replace(subject.config, swizzle=random.choice((None, None, 1, 3))),
        subject.dynamic,
        random.choice((None, subject.fewest_sms, subject.fewest_sms + 4)),
        random.choice((1.0, 2.0, -1.0)),
        random.choice((0.0, 1.0, -3.0)),
        Placement(0, (spaced(pixel * problem.image[1], problem.dtype), pixel, 1)),
        Placement(0, (0, 1, spaced(problem.k, problem.dtype))),
        Placement(0, (0, spaced(problem.n, problem.traits.out_dtype), 1)),
        Placement(0, (0, problem.n, 1)) if problem.c_dtype else None,
        random.getrandbits(32),
    )


def lines_of(problem: Problem) -> tuple[int, int, int]:
    """The shape in which `a` is stored."""
    assert problem.image
    assert problem.convolution
    return problem.images * problem.image[0], problem.image[1], problem.convolution.channels


def convolved(problem: Problem, lines: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """[M, N], summed tap by tap. The inputs are small integers, so fp32 is exact."""
    window = problem.convolution
    assert window
    images = lines.astype(np.float32).reshape(problem.images, -1, *lines.shape[1:])
    padded = np.pad(images, ((0, 0), *((side, side) for side in window.padding), (0, 0)))
    filters = b.astype(np.float32).reshape(*window.size, window.channels, problem.n)
    (height, width), sums = problem.results, np.zeros((problem.m, problem.n), np.float32)
    for y, x in product(*map(range, window.size)):
        taps = padded[:, y * window.dilation[0] :: window.stride[0], x * window.dilation[1] :: window.stride[1]]
        sums += taps[:, :height, :width].reshape(problem.m, -1) @ filters[y, x]
    return sums


def as_images(problem: Problem, a: Array, b: Array, *by_pixel: Array | None) -> list[Array | None]:
    """A case's operands in the four dimensions that a convolution takes."""
    window = problem.convolution
    assert window
    assert problem.image

    def split(array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        return Array(array.pointer, shape, array.dtype, strides=strides, device=array.device)

    def results(array: Array) -> Array:
        (height, width), pixel = problem.results, array.strides[1]
        return split(
            array, (problem.images, height, width, problem.n), (height * width * pixel, width * pixel, pixel, 1)
        )

    channels = window.channels
    return [
        split(a, (problem.images, *problem.image, channels), (problem.image[0] * a.strides[0], *a.strides)),
        split(b, (problem.n, *window.size, channels), (b.strides[2], window.size[1] * channels, channels, 1)),
        *(results(array) if array else None for array in by_pixel),
    ]
