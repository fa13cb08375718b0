"""What doctor makes of `multipathd show config`."""

import pytest

from flexdriver.admin.machine import multipath_findings

BUILT_IN = '\tdevnode "!^(sd[a-z]|dasd[a-z]|nvme[0-9])"\n\tdevice {\n\t\tvendor "SGI"\n\t}'


def errors(line, exception='property "(SCSI_IDENT_|ID_WWN)"'):
    settings = f"blacklist {{\n{BUILT_IN}\n\t{line}\n}}\nblacklist_exceptions {{\n\t{exception}\n}}\n"
    return [finding.message for finding in multipath_findings(settings)]


@pytest.mark.parametrize(
    "line",
    [
        *(
            f'devnode "{each}"'
            for each in ("^sda$", "^sda", "sda[0-9]*", "^sd[a-c]$", ".*loop.*", "(", "^hd[a-z]")
        ),
        *(f'wwid "{each}"' for each in ("3600508b1001c0001", ".*QEMU.*", "sd")),
    ],
)
def test_a_blacklist_of_some_disks_is_no_error(line):
    assert errors(line) == []


@pytest.mark.parametrize(
    "line",
    [
        *(f'devnode "{each}"' for each in ("*", ".*", "^sd", "^(hd|sd)[a-z]+$", "^sd[[:alpha:]]", "!^nvme")),
        *(f'wwid "{each}"' for each in ("*", ".*", "^.+$")),
    ],
)
def test_a_blacklist_of_every_disk_is_an_error_unless_it_has_exceptions(line):
    assert errors(line) == [f"its blacklist hides every SCSI disk by {line.split()[0]}"]
    assert errors(line, 'wwid "36005076.*"') == []
