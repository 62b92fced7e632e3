import json
import logging
import sys

from app.cli.logs import JsonFormatter, TextFormatter


def test_a_message_stays_on_one_line():
    record = logging.makeLogRecord({"msg": "a%sb", "args": ("\n\x1b",), "levelname": "INFO"})
    assert TextFormatter().format(record).endswith("INFO    a  b")


def test_a_traceback_stays_inside_its_json_line():
    try:
        raise ValueError("cause")
    except ValueError:
        record = logging.makeLogRecord({"msg": "a", "exc_info": sys.exc_info()})
    [line] = JsonFormatter().format(record).splitlines()
    assert json.loads(line)["exception"].endswith("ValueError: cause")
