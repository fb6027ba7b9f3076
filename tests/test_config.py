import pytest

import tf_mkl_passes as mkl


def load(tmp_path, content):
    path = tmp_path / "my.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return mkl.Config.load(path)


def test_profiles():
    assert mkl.Config.load("default") == mkl.Config.load(None) == mkl.Config()
    assert mkl.Config.load("strict").exact_non_finite
    assert "MatMul" in mkl.Config.load("recommender").ops


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_file_extends_a_profile(tmp_path, prefix, newline):
    config = load(
        tmp_path, prefix + newline.join([b'extends = "strict"', b'remove_ops = ["Relu"]'])
    )
    assert config.guard_empty and config.remove_ops == ("Relu",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("remove_op = []", "unknown key 'remove_op'; did you mean 'remove_ops'"),
        ("[settings]\nlayout = 'nhwc'", "unknown key 'settings'"),
        ("layout = 'nchw'", "layout must be one of"),
        ("guard_empty = 'yes'", "true or false"),
        ("ops = 'Conv2D'", "a list of op names"),
        ("add_ops = [1]", "a list of op names"),
        ("extends = 'fast'", "extends must be one of"),
        ("layout = ", "my.toml: Invalid value"),
        ("layout = 'nhwc'".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(mkl.Error, match=message):
        load(tmp_path, content)


def test_a_misspelt_profile_or_op():
    with pytest.raises(mkl.Error, match="did you mean 'strict'"):
        mkl.Config.load("stirct")
    with pytest.raises(mkl.Error, match="did you mean 'Conv2D'"):
        mkl.function(abs, config=mkl.Config(remove_ops=["conv2d"]))
