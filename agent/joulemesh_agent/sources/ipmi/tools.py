"""Reads a BMC by running ipmitool or FreeIPMI, for machines where only sudo reaches it."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.ipmi.bmc import BusyError, DcmiReading, NoDcmiError, dcmi_failure
from joulemesh_agent.sources.ipmi.config import IpmiConfig
from joulemesh_agent.sources.local_log import log_only
from joulemesh_agent.sources.tool import Tool
from joulemesh_proto.power_sensors import Sensor, numbered

WATTS = re.compile(r"^\s*(?:Instantaneous power reading|Current Power)\s*:\s*(\d+) Watts", re.M)
ACTIVE = re.compile(r"(?:Power reading state is|Power Measurement)\s*:\s*(?:activated|Active)\b")
# ipmitool 1.8.19 puts the next field on the stamp's line.
STAMP = re.compile(r"^\s*(?:IPMI timestamp|Time Stamp)\s*:(.*?)(?:Sampling period|$)", re.M)
COMPLETION_CODE = re.compile(r"DCMI request failed because: .*\(([0-9a-f]{1,2})\)")
UNSUPPORTED = re.compile(r"unsupported|not supported|invalid command|not compliant", re.I)
NUMBER = re.compile(r"\d+(\.\d+)?")

Row = tuple[str, int, float | None]
"""A sensor's name, entity and watts."""


class ToolBmc(ABC):
    package: str
    dcmi_command: Sequence[str]
    sensors_command: Sequence[str]

    def __init__(self, config: IpmiConfig, password: str) -> None:
        self.config = config
        self.password = password
        self._tool = Tool(config.timeout_s, sudo=config.sudo)
        self._listing: dict[Sensor, float | None] | None = None

    def read_dcmi(self) -> DcmiReading:
        self._listing = None
        status, output, errors = self._run(self.dcmi_command)
        if status == 0 and (watts := WATTS.search(output)):
            stamp = STAMP.search(output)
            return DcmiReading(float(watts[1]), bool(ACTIVE.search(output)), stamp and stamp[1])
        if code := COMPLETION_CODE.search(errors + output):
            raise dcmi_failure(int(code[1], 16))
        seen = self._failure(self.dcmi_command, errors or output)
        if status == 0 or UNSUPPORTED.search(errors):
            raise NoDcmiError(seen)
        raise BusyError(seen) if "get_power_reading" in errors else SourceError(seen)

    def sensors(self) -> list[Sensor]:
        listing = self._listing = self._list()
        # Those with a reading come first, as only they are known to be in watts.
        return sorted(listing, key=lambda sensor: listing[sensor] is None)

    def read_sensors(self, sensors: Sequence[Sensor]) -> dict[Sensor, float | None]:
        # A listing takes seconds, so the one just made for `sensors` serves as the first reading.
        listing, self._listing = self._listing or self._list(), None
        return {sensor: listing.get(sensor) for sensor in sensors}

    def close(self) -> None:
        self._tool.stop()

    @abstractmethod
    def rows(self, output: str) -> Iterator[Row]:
        """The sensors that are in watts, or that may be when they have no reading."""

    @abstractmethod
    def lan_arguments(self) -> list[str]:
        """How to reach `host`, with the password on standard input."""

    def secret_input(self) -> str:
        return f"{self.password}\n"

    def _list(self) -> dict[Sensor, float | None]:
        status, output, errors = self._run(self.sensors_command)
        if status:
            raise SourceError(self._failure(self.sensors_command, errors or output))
        return numbered(self.rows(output))

    def _run(self, command: Sequence[str]) -> tuple[int, str, str]:
        sudo = [_find("sudo", "sudo"), "-n"] if self.config.sudo else []
        lan = self.lan_arguments() if self.config.host else []
        words = [*sudo, _find(command[0], self.package), *lan, *command[1:]]
        try:
            return self._tool.run(
                f"`{' '.join(command)}`", words, self.secret_input() if lan else ""
            )
        except OSError as error:
            raise SourceError(f"cannot run {command[0]}: {error.strerror}") from None

    def _failure(self, command: Sequence[str], text: str) -> str:
        said = log_only(f"{command[0]} said", text)
        if self.config.sudo and "sudo" in text:
            rule = " ".join([_find(command[0], self.package), *command[1:]])
            return f"sudo refused ({said}); allow this user `NOPASSWD: {rule}` in sudoers"
        seen = f"`{' '.join(command)}` gave no reading ({said})"
        local = not (self.config.sudo or self.config.host)
        denied = re.search("permission denied|could not open device", text, re.I)
        advice = "; if only root may open the device, set sudo = true" if local and denied else ""
        return seen + advice


class Ipmitool(ToolBmc):
    package = "ipmitool"
    dcmi_command = ("ipmitool", "dcmi", "power", "reading")
    sensors_command = ("ipmitool", "sdr", "elist", "full")

    def rows(self, output: str) -> Iterator[Row]:
        for line in output.splitlines():
            match [cell.strip() for cell in line.split("|")]:
                case [name, value, "Watts", *_]:  # The layout of `ipmitool sensor`.
                    yield name, 0, _number(value)
                case [name, _, state, entity, reading]:
                    value, _, unit = reading.partition(",")[0].partition(" ")
                    # A sensor with no reading shows no unit either.
                    if unit == "Watts" or state == "ns":
                        yield name, int(_number(entity) or 0), _number(value)

    def lan_arguments(self) -> list[str]:
        config = self.config
        privilege = "administrator" if config.privilege == "admin" else config.privilege
        options = {"-I": "lanplus", "-H": config.host, "-p": config.port, "-U": config.username}
        options |= {"-f": "/dev/stdin", "-L": privilege, "-C": config.cipher_suite}
        return [str(word) for pair in options.items() if pair[1] is not None for word in pair]


class FreeIpmi(ToolBmc):
    package = "freeipmi-tools or freeipmi"
    dcmi_command: Sequence[str] = ("ipmi-dcmi", "--get-system-power-statistics")
    sensors_command: Sequence[str] = ("ipmi-sensors", "--quiet-cache", "--sdr-cache-recreate")

    def __init__(self, config: IpmiConfig, password: str) -> None:
        super().__init__(config, password)
        if config.workarounds:
            flags = f"--workaround-flags={','.join(config.workarounds)}"
            self.dcmi_command = [*self.dcmi_command, flags]
            self.sensors_command = [*self.sensors_command, flags]

    def rows(self, output: str) -> Iterator[Row]:
        for line in output.splitlines():
            match [cell.strip() for cell in line.split("|")]:
                case [_, name, _, value, "W", _] | [_, name, _, _, value, "W", _]:
                    yield name, 0, _number(value)

    def lan_arguments(self) -> list[str]:
        config = self.config
        host = f"[{config.host}]" if ":" in str(config.host) else config.host
        options = {
            "driver-type": "LAN_2_0",
            "hostname": f"{host}:{config.port}" if config.port else config.host,
            "username": config.username,
            "config-file": "/dev/stdin",
            "privilege-level": config.privilege or "admin",
            "cipher-suite-id": config.cipher_suite,
        }
        return [f"--{key}={value}" for key, value in options.items() if value is not None]

    def secret_input(self) -> str:
        escaped = re.sub(r'([\\"#])', r"\\\1", self.password)
        return f'password "{escaped}"\n'


TOOLS: dict[str, type[Ipmitool | FreeIpmi]] = {"ipmitool": Ipmitool, "freeipmi": FreeIpmi}


def _find(program: str, package: str) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/usr/local/sbin")
    if not path:
        raise SourceError(f"{program} is not on PATH; install the package {package}")
    return path


def _number(text: str) -> float | None:
    return float(text) if NUMBER.fullmatch(text) else None
