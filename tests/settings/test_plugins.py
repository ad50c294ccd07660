"""Discovery of the local modules that a user's Python file imports."""

from latentmc.settings.plugins import list_file_and_local_imports


def test_import_discovery_skips_relative_imports_and_resolves_symlinks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "helper.py").write_text("")
    (tmp_path / "lib" / "real.py").write_text("try: from . import a\nexcept: import helper\n")
    (tmp_path / "link.py").symlink_to("lib/real.py")
    assert [file.name for file in list_file_and_local_imports("link.py")] == [
        "link.py",
        "helper.py",
    ]
