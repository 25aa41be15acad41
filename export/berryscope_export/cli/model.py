"""`berryscope model`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from berryscope.apps.cli.console import create_app, print_json, print_note, print_table, show_steps
from berryscope.apps.cli.model_updates import DAEMON_RELOAD_NOTE, delete_superseded_bundles
from berryscope.apps.cli.options import BackendOption, JsonOption
from berryscope.apps.cli.sync import UrlArgument
from berryscope_export.cli.parity_results import print_parity_results

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import Precision

app = create_app()
_SigningKeyOption = Annotated[
    Path, typer.Option("--key", envvar="BERRYSCOPE_SIGNING_KEY", help="The private key from `model keygen`.")
]


@app.callback(no_args_is_help=True)
def model() -> None:
    """Install or roll back this device's model, or roll a signed model out to the rigs."""


@app.command()
def install(
    bundle: Annotated[str, typer.Argument(help="A bundle directory, or a name that `model list` shows.")],
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None,
        typer.Option(case_sensitive=False, help="TensorRT engine precision. Default: the last one built, else fp16."),
    ] = None,
    backend: BackendOption = None,
) -> None:
    """Build a bundle's engines, run the parity check on this device, and activate the bundle if it passes."""
    from berryscope.deploy.device import install_model

    installed = install_model(bundle, lambda candidate: _prepare_with_progress(candidate, precision, backend))
    print(f"Installed {installed.label} as the model to {installed.manifest.task} with. {DAEMON_RELOAD_NOTE}")
    delete_superseded_bundles(installed.manifest.task)


@app.command()
def rollback(
    task: Annotated[Literal["detect", "segment"], typer.Option(help="The task whose model to roll back.")] = "detect",
) -> None:
    """Activate the previous model, and in the end the shipped one."""
    from berryscope.deploy.device import roll_back_model

    roll_back_model(
        task, _prepare_with_progress, lambda bundle: print(f"Went back to {bundle.label}. {DAEMON_RELOAD_NOTE}")
    )


@app.command()
def keygen(key: Annotated[Path, typer.Argument(help="Output path of the private key.")]) -> None:
    """In the office: generate the key pair for signing models."""
    from berryscope.deploy.keys import generate_key_pair

    public_path = generate_key_pair(key)
    print(f"Wrote {key}. Keep it in the office, with a backup: whoever has it chooses every rig's model.")
    print(f"Next, once on each rig: sudo berryscope model trust {public_path.name}")


@app.command()
def trust(
    key: Annotated[Path | None, typer.Argument(help="A .pub file from `model keygen`. Default: list the keys.")] = None,
    remove: Annotated[str | None, typer.Option(help="Stop trusting the key with this id.")] = None,
) -> None:
    """On a rig: trust a public key, so that each sync installs the models that it signs."""
    from berryscope.deploy.keys import TrustedKeys, read_public_key

    keys = TrustedKeys()
    if key:
        keys.add(read_public_key(key))
    if remove:
        keys.remove_key(remove.strip().lower())
    print(f"Trusted keys: {', '.join(keys.list_ids()) or 'none'}")


@app.command()
def publish(
    bundle: Annotated[str, typer.Argument(help="A bundle directory, or a shipped model's name.")],
    url: UrlArgument,
    key: _SigningKeyOption,
    rig: Annotated[
        list[str] | None,
        typer.Option(help="Only to this rig: its host name, or its name in `model status`. Repeatable. Default: all."),
    ] = None,
) -> None:
    """In the office: sign a bundle, and upload it to the drive or store that the rigs sync with."""
    from berryscope.deploy import publishing
    from berryscope.deploy.installed import open_bundle_by_name
    from berryscope.deploy.keys import compute_key_id, read_private_key
    from berryscope.system.passwords import redact_source

    private_key, rigs = read_private_key(key), [name for names in rig or () for name in names.split(",")]
    with show_steps("Publishing"):
        release = publishing.publish_bundle(open_bundle_by_name(bundle), url, private_key, rigs, print_note)
    print(f"Published {release.label} to {redact_source(url)}, for {', '.join(release.rigs) or 'all rigs'}.")
    print(f"Each installs it at its next sync, if it trusts the key {compute_key_id(private_key.public_key())}.")
    if release.rigs:
        print("Next: check `berryscope model status`, then publish without --rig, or run `berryscope model withdraw`.")


@app.command()
def withdraw(
    model: Annotated[str, typer.Argument(help="A published model: its name, its NAME@HASH or its bundle directory.")],
    url: UrlArgument,
    key: _SigningKeyOption,
) -> None:
    """In the office: withdraw a published model, so that each rig stops using it at its next sync."""
    from berryscope.deploy.keys import read_private_key
    from berryscope.deploy.publishing import withdraw_model

    withdrawal, fallback = withdraw_model(model, url, read_private_key(key))
    successor = fallback.label if fallback else "its previous model (with Berryscope 0.2, to the shipped one)"
    print(f"Withdrew {withdrawal.label}. At its next sync, each rig that runs it changes to {successor}.")


@app.command("status")
def show_status(url: UrlArgument, as_json: JsonOption = False) -> None:
    """In the office: show the model that each rig reported at its last sync, and the one published for it."""
    from berryscope.deploy.fleet import describe_rigs
    from berryscope.storage.sync.urls import open_target

    with open_target(url) as target:
        rows = describe_rigs(target)
    if not rows:
        return print_note(f"no rig has synced to {target.label} yet")
    _print_rows(rows, as_json)


@app.command("list")
def list_models(as_json: JsonOption = False) -> None:
    """List the shipped and installed models, and which are active."""
    from berryscope.deploy.installed import describe_models
    from berryscope.storage.log.device import get_device_name

    _print_rows(describe_models(), as_json, f"Models on {get_device_name()}")


def _print_rows(rows: list[dict[str, Any]], as_json: bool, title: str | None = None) -> None:
    if as_json:
        for row in rows:
            print_json(row)
    else:
        columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        print_table(columns, [[row[name] for name in columns] for row in rows], title)


def _prepare_with_progress(bundle: Bundle, precision: Precision | None = None, backend: str | None = None) -> None:
    from berryscope.deploy.device import prepare_bundle

    with show_steps("Reading the model") as report:
        results = prepare_bundle(bundle, precision, backend, report)
    print_parity_results(results)
