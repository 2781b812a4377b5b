"""`joulemesh keys`."""

from pathlib import Path
from typing import get_args

import click

from joulemesh.options.declaring import FILE, Commands, argument, choice, flag, option
from joulemesh.terminal.output import say, start_logging
from joulemesh_collector.render.units import printable
from joulemesh_collector.service.auth import keyring
from joulemesh_collector.service.auth.identities import Entry, Role
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

_folder = argument(FILE, metavar="DIR")
_names = argument(metavar="SET")
_role = choice(get_args(Role), None, required=True)
_days = option(
    "N", "How long new certificates are valid.", type=click.IntRange(1, 3650), default=825
)
_devices = option("SET", "What an agent may write; {name} is its own name, which is the default.")
_nodes = option("SET", "The `node` names that an agent may use; by default, its own.")
_any = flag("Tie an agent to no device and no name.")


@click.group("keys", cls=Commands)
def command() -> None:
    """Make and rotate a cluster's CA, certificates and tokens. No secret is ever printed."""
    start_logging()


@command.command()
def init(
    folder: Path = _folder,
    host: tuple[str, ...] = option(
        "NAME",
        "A name or address by which clients reach the collector.",
        multiple=True,
        required=True,
    ),
    agents: str | None = option("SET", "Nodes that each get an agent's identity."),
    mutual_tls: bool = flag("Admit only clients that show a certificate."),
    days: int = _days,
) -> None:
    """Make the keys of a new cluster in DIR, with the identities `operator` and `viewer`."""
    entries = [Entry(name="operator", role="operator"), Entry(name="viewer", role="viewer")]
    for name in nodeset.expand(agents) if agents else ():
        entries.append(Entry(name=name, role="agent", devices=name))
    keyring.create(folder, host, entries, days, mutual=mutual_tls)
    say(
        f"give {folder / 'collector'} to the collector, and each folder of {folder / 'clients'} to"
        " its own node or person, as --credentials"
    )


@command.command()
def add(
    folder: Path = _folder,
    names: str = _names,
    role: Role = _role,
    devices: str | None = _devices,
    nodes: str | None = _nodes,
    any_device: bool = _any,
    days: int = _days,
) -> None:
    """Add an identity for each name in SET."""
    entries = []
    for name in nodeset.expand(names):
        tied = _tie(name, devices, nodes, any_device=any_device) if role == "agent" else devices
        entries.append(Entry(name=name, role=role, devices=tied, nodes=nodes))
    with keyring.opened(folder) as ring:
        ring.add(entries, days)
    say(f"their credentials are in {folder / 'clients'}")


@command.command()
def allow(
    folder: Path = _folder,
    names: str = _names,
    devices: str | None = _devices,
    nodes: str | None = _nodes,
    any_device: bool = _any,
) -> None:
    """Set anew what the agents in SET may write."""
    ties = {
        name: _tie(name, devices, nodes, any_device=any_device) for name in nodeset.expand(names)
    }
    with keyring.opened(folder) as ring:
        ring.allow(ties, nodes)


@command.command()
def revoke(folder: Path = _folder, names: str = _names) -> None:
    """Remove the identities in SET, and end their open streams."""
    with keyring.opened(folder) as ring:
        ring.revoke(nodeset.expand(names))


@command.command()
def rotate(
    what: str = argument(click.Choice(["tokens", "certificates", "ca"])),
    folder: Path = _folder,
    only: str | None = option("SET", "Only these identities, and not the collector."),
    host: tuple[str, ...] = option("NAME", "The collector's new names.", multiple=True),
    days: int = _days,
) -> None:
    """Make new ones. The old stay valid until `joulemesh keys retire`."""
    if (only is not None and what == "ca") or (host and (only or what != "certificates")):
        raise InputError("--only is for tokens or certificates, and --host for all certificates")
    names = [] if only is None else nodeset.expand(only)
    with keyring.opened(folder) as ring:
        if what == "tokens":
            ring.rotate_tokens(names)
        elif what == "certificates":
            ring.rotate_certificates(names, days, host)
        else:
            ring.rotate_ca()
    then = "rotate certificates" if what == "ca" else "retire"
    say(f"copy the collector's folder, then the clients'; after that, run `joulemesh keys {then}`")


@command.command()
def retire(folder: Path = _folder) -> None:
    """Stop accepting the tokens, certificates and CAs that rotation has replaced."""
    with keyring.opened(folder) as ring:
        if not ring.retire():
            say("warning: the old CA is still in use; run `joulemesh keys rotate certificates`")


@command.command("list")
def list_(folder: Path = _folder) -> None:
    """Show each identity, its role, and what it may write."""
    with keyring.opened(folder) as ring:
        width = max((len(entry.name) for entry in ring.entries), default=0)
        for entry in ring.entries:
            notes = [f"writes {entry.devices or 'any device'}"] if entry.role == "agent" else []
            notes += [f"as {entry.nodes}"] if entry.nodes else []
            if entry.token_sha256[1:] or entry.certificate_sha256[1:]:
                notes.append("(older secrets still valid)")
            line = f"{entry.name:{width}}  {entry.role:8}  {' '.join(notes)}"
            click.echo(printable(line.rstrip()))


def _tie(name: str, devices: str | None, nodes: str | None, *, any_device: bool) -> str | None:
    if any_device and (devices, nodes) != (None, None):
        raise InputError("--any-device goes with neither --devices nor --nodes")
    if any_device:
        return None
    return (nodes or name) if devices is None else devices.replace("{name}", name)
