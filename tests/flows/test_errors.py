from flows.errors import InputError, is_command_line


def test_message_names_options_only_in_command():
    error = InputError("Two zones.", file="a.csv", setting="sweep_format.cap_column", fix={"where": {"zone": "DE"}})
    site_file_usage = ', or in a site file `{ path = "a.csv", where = { "zone" = "DE" } }`.'
    assert str(error) == (
        'a.csv: Two zones. Setting: sweep_format.cap_column. Use `{"path": "a.csv", "where": {"zone": "DE"}}`'
        + site_file_usage
    )
    with is_command_line.set(True):
        assert str(error) == (
            "a.csv: Two zones. Setting: sweep_format.cap_column (--sweep-format). Use `--where zone=DE`"
            + site_file_usage
        )
