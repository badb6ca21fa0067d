from trainer_sidecar.supervisor.output import SharedStream, TaggedWriter


def test_an_overlong_line_goes_out_in_parts_and_no_other_rank_joins_it(tmp_path):
    stream, bar = SharedStream(), b"#" * 20_000
    one, two = TaggedWriter(stream, "1: "), TaggedWriter(stream, "2: ")
    with (tmp_path / "log").open("wb") as log:
        for writer, data in ((one, bar), (one, bar), (two, b"a\nb"), (one, bar), (one, b""), (two, b"")):
            writer.write(log.fileno(), data)
    assert (tmp_path / "log").read_bytes().split(b"\n") == [b"1: " + bar * 2, b"2: a", b"1: " + bar, b"2: b", b""]
