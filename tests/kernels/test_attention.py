import pytest
import torch

from recaption.kernels.backend import PAGE_TOKENS, Batch, CacheShape

LAYER = 1


class Scene:
    """Sequences of random heads, on shuffled pages of one cache."""

    def __init__(self, backend, lengths, query_heads=6, kv_heads=2, size=64):
        self.lengths, self.heads, self.size = lengths, [query_heads, kv_heads, kv_heads], size
        width = -(-max(lengths) // PAGE_TOKENS)
        self.table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(len(lengths), width)
        self.angles = torch.rand(width * PAGE_TOKENS, size // 2) * 7
        rotary = torch.cat([self.angles.cos(), self.angles.sin()], dim=1)
        self.cache = backend.int8_cache(CacheShape(2, kv_heads, size), self.table.numel() + 1, rotary)
        self.qkv = [torch.randn(length, sum(self.heads) * size) + 0.3 for length in lengths]

    def run(self, spans):
        positions = torch.cat([torch.arange(start, end, dtype=torch.int32) for _, start, end in spans])
        sequences = torch.tensor([s for s, start, end in spans for _ in range(start, end)], dtype=torch.int32)
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in spans])
        batch = Batch(positions, sequences, self.table)
        self.cache.write(LAYER, qkv, batch)
        return self.cache.attend(LAYER, qkv, batch)

    def run_whole(self):
        return self.run([(sequence, 0, length) for sequence, length in enumerate(self.lengths)])

    def expected(self, sequence):
        """Attention in float64 on keys and values rounded to 256 levels, with RoPE as complex rotation."""
        length = self.lengths[sequence]
        queries, keys, values = self.qkv[sequence].double().view(length, -1, self.size).split(self.heads, 1)

        def rope(x):
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * self.angles[:length, None].double())
            return torch.cat([turned.real, turned.imag], -1)

        def stored(x):
            low, high = x.aminmax(dim=-1, keepdim=True)
            rounded = ((x - low) / (high - low) * 255).round() * (high - low) / 255 + low
            return rounded.repeat_interleave(self.heads[0] // self.heads[1], 1)

        scores = torch.einsum("qhd,khd->hqk", rope(queries), stored(rope(keys))) / self.size**0.5
        scores += torch.full((length, length), -torch.inf).triu(1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), stored(values)).flatten(1).float()


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "size"),
    [(1, 1, 32), (9, 3, 64), (4, 4, 64), (7, 1, 96), (4, 1, 128), (2, 1, 256)],
)
def test_matches_float_attention_on_the_rounded_cache(backend, query_heads, kv_heads, size):
    scene = Scene(backend, [1, 16, 17, 65, 530], query_heads, kv_heads, size)
    error = (scene.run_whole() - torch.cat([scene.expected(sequence) for sequence in range(5)])).abs()
    # A value that lies halfway may round to the other level, which is worth up to a step: 8 / 255.
    assert error.max() < 8 / 255
    # Leaving the cache unrounded would give 1e-3.
    assert error.mean() < 3e-5


@pytest.mark.parametrize("chunk", [1, 5, 16, 100])
def test_chunking_and_batching_change_no_bit(backend, chunk):
    scene = Scene(backend, [290, 290])
    whole = scene.run_whole().view(2, 290, -1)
    for start in range(0, 290, chunk):
        end = min(start + chunk, 290)
        assert torch.equal(scene.run([(1, start, end)]), whole[1, start:end])


def test_what_a_page_held_before_is_never_seen(backend):
    scene = Scene(backend, [48])
    clean, rows = scene.run([(0, 0, 35)]), scene.qkv[0]
    scene.qkv[0] = torch.full_like(rows, torch.nan)
    assert scene.run_whole().isnan().all()
    scene.qkv[0] = rows
    assert torch.equal(scene.run([(0, 0, 35)]), clean)


def test_equal_values_are_averaged_without_overflow(backend):
    scene = Scene(backend, [1100], 1, 1, 32)
    value = torch.tensor([-3.0, 5.0]).repeat(16)
    scene.qkv[0] = torch.cat([torch.zeros(64), value]).repeat(1100, 1)
    torch.testing.assert_close(scene.run_whole(), value.expand(1100, 32), rtol=1e-4, atol=1e-4)


def test_a_copied_page_reads_like_its_source(backend):
    scene = Scene(backend, [20])
    last = scene.run_whole()[-1:]
    spare = scene.table.numel()
    scene.cache.copy_page(int(scene.table[0, 0]), spare)
    scene.table[0, 0] = spare
    assert torch.equal(scene.run([(0, 19, 20)]), last)
