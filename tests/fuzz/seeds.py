"""Writes small valid inputs for each fuzz target, and a dictionary of their words, into the folder given."""

import gzip
import json
import re
import struct
import sys
from pathlib import Path


def safetensors(tensors: list[tuple[str, list[int], int]]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for index, (dtype, shape, size) in enumerate(tensors):
        header[f"t{index}"] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + bytes(range(end))


def npy(descr: str, shape: tuple[int, ...], *, fortran: bool = False, version: int = 1) -> bytes:
    header = repr({"descr": descr, "fortran_order": fortran, "shape": shape}).encode() + b"\n"
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header + bytes(range(48))


def idx(code: int, shape: list[int], size: int) -> bytes:
    return bytes([0, 0, code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + bytes(range(size))


def tokenizer(steps: list[object], model: dict[str, object], **stages: object) -> bytes:
    vocab = {token: index for index, token in enumerate(["a", "b", "Ġ", "1", "ab", "aa", "Ġab"])}
    description = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"vocab": vocab, "merges": ["a b", ["a", "a"], "Ġ ab"], **model},
        **stages,
    }
    return (json.dumps(description, separators=(",", ":"), ensure_ascii=False) + "\0aaab ab<s>11  é's\n").encode()


def seeds() -> dict[str, list[bytes]]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": r"(?i:'s)|\p{N}{1,3}|[^\s\p{L}]+|\s+(?!\S)"}}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [7]}},
    }
    added = [{"id": 7, "content": "<s>", "special": True, "normalized": False}]
    arrays = [idx(0x08, [2, 3], 6), idx(0x09, [4], 4), idx(0x0B, [1, 2, 2], 8), idx(0x0E, [], 8), idx(0x0D, [0, 2], 0)]
    return {
        "safetensors": [
            safetensors([("F32", [2, 3], 24)]),
            safetensors([("I64", [], 8), ("BF16", [2], 4), ("U8", [0, 3], 0)]),
            safetensors([("I8", [3], 3), ("U32", [1], 4), ("BOOL", [2], 2), ("F4", [2], 1)]),
        ],
        "npy": [npy("<f4", (2, 3)), npy(">i2", (2, 3, 2), fortran=True), npy("|b1", ()), npy("<u4", (0,), version=2)],
        "idx": arrays + [gzip.compress(array, level, mtime=0) for array in arrays for level in (0, 9)],
        "tokenizer": [
            tokenizer([byte_level], {"type": "BPE"}, decoder=byte_level),
            tokenizer(
                [{"type": "Digits", "individual_digits": True}, byte_level], {"unk_token": "1", "fuse_unk": True}
            ),
            tokenizer([split, byte_level], {"ignore_merges": True}, added_tokens=added, post_processor=template),
        ],
        "text": ["é 世\r\n😀\n".encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")],
    }


def main(folder: Path) -> None:
    for target, inputs in seeds().items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for index, content in enumerate(inputs):
            (folder / target / f"seed-{index}").write_bytes(content)
        words = {"4294967296", "18446744073709551615", "null"}
        words.update(word.decode() for word in re.findall(rb"[A-Za-z_]{3,}", b" ".join(inputs)))
        (folder / f"{target}.dict").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
