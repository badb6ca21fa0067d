import time

from trainer_sidecar.supervisor.bootstrap import import_guard


def test_another_copy_of_a_library_counts_only_where_it_would_win(tmp_path):
    site, ours, vendored = (tmp_path / name for name in ("site-packages", "ours", "site-packages/ray"))
    for each in (site, ours, vendored):
        each.mkdir()
        (each / "library.py").touch()
    files, earlier = {"library": str(site / "library.py")}, [str(site)]

    assert import_guard.first_shadowed_library([str(ours), *earlier], earlier, files) == "library"
    assert import_guard.first_shadowed_library([str(ours), *earlier], [*earlier, str(ours)], files) == "library"
    assert import_guard.first_shadowed_library([*earlier, str(ours)], earlier, files) is None
    assert import_guard.first_shadowed_library([str(vendored), "missing", *earlier], earlier, files) is None
    assert import_guard.first_changed_file(files.values(), time.time() + 1) is None
    assert import_guard.first_changed_file(files.values(), 0) == files["library"]
