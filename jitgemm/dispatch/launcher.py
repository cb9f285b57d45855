"""A GEMM's launch, with everything settled but its addresses, scalars and stream. This is the warm path."""

from collections.abc import Sequence
from typing import Any

from jitgemm import process, settings
from jitgemm.gpu import driver
from jitgemm.jit import modules, tensor_map
from jitgemm.jit.launcher import Frame, Launcher
from jitgemm.jit.modules import Function
from jitgemm.jit.tensor_map import MAP_BYTES, starts_with_its_address
from jitgemm.kernels.arguments import ROUTES, TERMS, TERMS_OFFSET, image_fields, operand_fields, pack_arguments
from jitgemm.kernels.family import TensorMapSpec
from jitgemm.planning.launch import Launch
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import EXTRAS, Images, Matrix, Operands

_MATRICES = Operands._fields[: -len(EXTRAS)]


class GemmFrame(Frame):
    """Its one parameter is the tensor maps, and then `Arguments`. Addresses are stored straight into `words`."""

    def __init__(self, launcher: "GemmLauncher", *addresses: int) -> None:
        specs, (overlaps, arguments) = launcher.kernel.tensor_maps, launcher.arguments()
        config, maps_bytes = modules.launch_config(launcher.function, (1, 1, 1), overlaps), len(specs) * MAP_BYTES
        super().__init__(launcher.handle, config, [maps_bytes + len(arguments)])
        self.parameters[maps_bytes:] = arguments
        self.words = self.parameters.cast("Q")
        self.terms_memory, self.terms = self.parameters[maps_bytes + TERMS_OFFSET :][: launcher.terms_bytes], b""

        maps: list[list[int]] = [[] for _ in _MATRICES]
        self.is_reusable = True
        for offset, spec in zip(range(0, maps_bytes, MAP_BYTES), specs, strict=True):
            index = _MATRICES.index(spec.operand)
            matrix, address = getattr(launcher.matrices, spec.operand), addresses[index]
            if spec.elastic:
                spec = spec._replace(box_lines=getattr(launcher.cut, spec.elastic) // spec.sharers)
            if encoded := _map_of(spec, matrix, launcher.images, address):
                self.parameters[offset : offset + MAP_BYTES] = encoded
                if starts_with_its_address(encoded, address):
                    maps[index].append(offset // 8)
                else:
                    self.is_reusable = False
        # An operand that has a map is reached through it alone, but a group's or an elastic tile's end needs a pointer.
        for index, words in enumerate(maps):
            if not words or (_MATRICES[index] == "out" and (launcher.kernel.traits.ragged or launcher.cut)):
                words.append(maps_bytes // 8 + index)
        self.places = tuple(words[0] for words in maps)
        self.more_places = tuple((word, index) for index, words in enumerate(maps) for word in words[1:])


class GemmLauncher(Launcher):
    # For each operand in the workspace, its index in `Operands` and its offset.
    _offsets: Sequence[tuple[int, int]] = ()

    def __init__(
        self, launch: Launch, matrices: Operands[Matrix], device: int, images: Images | None = None, **fields: int
    ) -> None:
        """`fields` are further ones of the kernel's `Arguments`."""
        super().__init__(_function_of(launch, device), device, launch.sm_cap, launch.units)
        self.kernel, self.matrices, self.images = launch.kernel, matrices, images
        self._launch, self._fields, self.cut = launch, fields, launch.schedule.cut
        self.terms_bytes = TERMS.size + ROUTES.size * bool(self.kernel.traits.routing)
        process.current.launchers.add(self)

    def arguments(self) -> tuple[bool, bytes]:
        """Whether the launch overlaps its neighbours, and the struct."""
        launch, schedule, (a, b, *_) = self._launch, self._launch.schedule, self.matrices
        # Under a cap, an overlapping neighbour would take the SMs that were meant to stay free.
        overlaps = settings.pdl() and self.sm_cap is None and driver.device(self.device).target.capability >= 90
        hints = {
            "a_read_once": schedule.columns == 1 and (a.batch == 1 or a.batch_stride != 0),
            "b_read_once": schedule.rows == 1 and (b.batch == 1 or b.batch_stride != 0),
            "constant_b": launch.constant_b,
            "overlap_next": overlaps and launch.hands_over,
            "max_utilization": (launch.max_utilization or 0) % 100,
        }
        of_images = image_fields(self.images, self.kernel.patch) if self.images else {}
        fields = (
            operand_fields(self.matrices) | of_images | schedule.fields() | hints | self._fields | dict(launch.fields)
        )
        if self.kernel.copies:
            fields["dynamic_k"] = self.matrices.out.columns
        return overlaps, pack_arguments(self.kernel.constants["arguments"], fields)

    def launch(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        """`terms` are packed by `arguments.TERMS`, and for an expert layer go on with `arguments.ROUTES`."""
        frames = self.frames
        try:
            frame = frames.pop()
        except IndexError:
            with driver.on_device(self.device):
                frame = GemmFrame(self, a, b, out)
        words = frame.words
        of_a, of_b, of_out = frame.places
        words[of_a] = a
        words[of_b] = b
        words[of_out] = out
        if frame.more_places:
            for word, operand in frame.more_places:
                words[word] = (a, b, out)[operand]
        if terms is not frame.terms:
            frame.terms_memory[:] = frame.terms = terms
        # A launch that fails has done nothing, and `submit` finds out why.
        if stream != frame.stream or frame.depends_on_context or frame.launch():
            self.submit(frame, stream)
        if frame.is_reusable:
            frames.append(frame)

    def place(self, addresses: list[Any], workspace: int) -> None:
        """Changes those of the addresses, in the order of `Operands`, whose operands are in the workspace."""
        for index, offset in self._offsets:
            addresses[index] = workspace + offset

    launch_placed = launch  # for addresses that have been through `place`


def _function_of(launch: Launch, device: int) -> Function:
    """Started under another kind of kernel, CTAs that fit two to an SM would pair up on the first SMs that it leaves.

    So in a step they ask for over half of the shared memory, if there are then SMs enough for all.
    """
    kernel = launch.kernel
    if not launch.in_step or launch.sm_cap or kernel.ctas_per_sm != 2 or kernel.copies or launch.adds_up:
        return kernel.function
    alone = kernel.function._replace(shared_bytes=driver.device(device).target.smem_per_cta(2) + 1024)
    with driver.on_device(device):
        resident = modules.resident_clusters(alone, driver.call("cuCtxGetCurrent"), device)
    return alone if resident >= launch.units else kernel.function


class CopyLauncher(GemmLauncher):
    """For a launch that reads or writes some of its operands in the workspace."""

    def __init__(self, launch: Launch, matrices: Operands[Matrix], device: int, **fields: int) -> None:
        copies = {copy.operand: copy.matrix for copy in launch.copies}
        if "b" in copies and not matrices.b.batch_stride:
            copies["b"] = copies["b"]._replace(batch_stride=0)
        if "out" in copies:
            fields["zeroes_unowned"] = False
        self._offsets = [(Operands._fields.index(copy.operand), copy.offset) for copy in launch.copies]
        super().__init__(launch, matrices._replace(**copies), device, None, **fields)

    def launch(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        workspace, alpha, beta, *extras = TERMS.unpack_from(terms)
        addresses = [a, b, out, *extras]
        self.place(addresses, workspace)
        a, b, out, *extras = addresses
        self.launch_placed(
            a, b, out, TERMS.pack(workspace, alpha, beta, *extras) + terms[TERMS.size : self.terms_bytes], stream
        )


def launcher_for(
    launch: Launch, matrices: Operands[Matrix], device: int, images: Images | None = None, **fields: int
) -> GemmLauncher:
    if launch.copies:
        return CopyLauncher(launch, matrices, device, **fields)
    return GemmLauncher(launch, matrices, device, images, **fields)


def allow_pdl(allowed: bool) -> None:
    """For every later launch, those of plans too. JITGEMM_PDL=0 keeps it off."""
    process.current.overrides["JITGEMM_PDL"] = "" if allowed else "0"
    for launcher in process.current.launchers.copy():
        launcher.frames = []  # a frame that is in flight goes back to the old pool


def _map_of(spec: TensorMapSpec, matrix: Matrix, images: Images | None, address: int) -> bytes | None:
    if images and spec.operand == "a":
        return _encode_windows(spec, matrix, images, address)
    if images and spec.operand == "b":  # each tap is a matrix of the batch, so that no box overhangs into the next
        window = images.window
        matrix = matrix._replace(batch=window.taps, rows=window.channels, batch_stride=window.channels)
    return _encode_matrix(spec, matrix, address)


def _encode_matrix(spec: TensorMapSpec, matrix: Matrix, address: int) -> bytes | None:
    """A map over (along a line, line, batch), so that no box overhangs into the next matrix of a batch.

    None if the kernel will not use this map.
    """
    size = DTYPES[matrix.dtype].bytes
    length, lines, line_stride = matrix.lines(spec.layout)
    box_lines = spec.box_lines_for(lines)
    if not (box_lines and length and lines):
        return None
    batch = matrix.batch if matrix.batch_stride else 1
    # A dimension of size 1 never uses its stride, but must have a valid one.
    spare_stride = ceil_div(length * size, 16) * 16
    strides = [line_stride * size if lines > 1 else spare_stride, matrix.batch_stride * size or spare_stride]
    extents, box = [length, lines, batch], [spec.line_bytes // size, box_lines, 1]
    if run := spec.gate_run:  # the lines become (line of a run, half, run)
        extents[1:2], box[1:2] = (run, 2, lines // (2 * run)), (run, 2, box_lines // (2 * run))
        line = strides[0]
        strides[:1] = (2 * line, line, 2 * line * run) if spec.interleaved else (line, line * (lines // 2), line * run)
    return tensor_map.encode("Tiled", size, address, extents, strides, [box], **_moved_as(spec))


def _encode_windows(spec: TensorMapSpec, matrix: Matrix, images: Images, address: int) -> bytes | None:
    """A map over (channel, x, y, image), whose boxes are one tap of each of a run of windows."""
    if not (box_lines := spec.box_lines_for(matrix.rows)):
        return None
    window, size = images.window, DTYPES[matrix.dtype].bytes
    # The first taps of the windows lie between these, which are counted from the image's own corners.
    first = [-padding for padding in window.padding]
    last = [padding - (span - 1) for padding, span in zip(window.padding, window.span, strict=True)]
    extents = [window.channels, *images.shape[::-1]]
    strides = [stride * size for stride in images.strides[::-1]]
    steps = [1, *window.stride[::-1], 1]
    box = [first[::-1], last[::-1], spec.line_bytes // size, box_lines]
    return tensor_map.encode("Im2col", size, address, extents, strides, box, steps=steps, **_moved_as(spec))


def _moved_as(spec: TensorMapSpec) -> dict[str, Any]:
    # wgmma would truncate fp32 to tf32, which biases the sum. TMA rounds it on the way in.
    swizzle = 0 if spec.line_bytes == 16 else spec.line_bytes
    return {"swizzle": swizzle, "l2_fetch_bytes": spec.l2_fetch_bytes, "rounds_to_tf32": spec.rounds_to_tf32}
