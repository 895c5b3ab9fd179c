"""A folder's `prepared` part: its graphs and calibration tables, which go on from one build to the next."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from aeroedge.compiler.graph_maker import MadeGraph
from aeroedge.compiler.int8.table import CalibrationTable, table_bytes
from aeroedge.core.contract import Contract
from aeroedge.core.errors import EngineError
from aeroedge.core.manifest import PREPARED, TABLE, EngineFolder
from aeroedge.core.prepared import GraphKind, Preparation, PreparedGraph

_HASH_DIGITS = 12  # in a file's name


class PreparedStore:
    """Its files are in `draft`, the engine folder that is being built, and are named relative to that."""

    def __init__(self, draft: Path) -> None:
        self.draft = draft
        self.preparations: dict[Contract, Preparation] = {}
        self.tables: list[str] = []  # file names, the latest last
        (draft / PREPARED).mkdir()

    def carry_over(self, folder: EngineFolder, model_sha256: str, skip_damaged: bool) -> None:
        """Take all of an earlier folder's tables, and its graphs if they are of this model."""
        manifest = folder.manifest
        ignored_errors = (EngineError,) if skip_damaged else ()
        table_files = manifest.tables
        if not table_files and TABLE in manifest.sha256:  # a manifest of version 3 or older has only the table in use
            table_files = (TABLE,)
        for table_file in table_files:
            with suppress(*ignored_errors):
                self._write_table(folder.file(table_file).read_bytes())
        if manifest.model_sha256 != model_sha256:
            return

        if not manifest.request and manifest.busiest_cells:  # all that such an old manifest has of a preparation
            contract = manifest.contract.plain()
            self.preparations[contract] = Preparation(contract=contract, busiest_cells=manifest.busiest_cells)
        for preparation in manifest.preparations:
            with suppress(*ignored_errors):
                for graph_file in _graph_files(preparation):
                    shutil.copyfile(folder.file(graph_file), self.path_of(graph_file))
                self.preparations[preparation.contract] = preparation

    def path_of(self, file: str) -> Path:
        return self.draft / file

    def preparation(self, contract: Contract) -> Preparation:
        """An empty one, if nothing is recorded for this contract yet."""
        return self.preparations.get(contract, Preparation(contract=contract))

    def update(self, contract: Contract, **fields: object) -> None:
        """Set fields of this contract's preparation."""
        self.preparations[contract] = msgspec.structs.replace(self.preparation(contract), **fields)

    def write_graph(self, made: MadeGraph) -> None:
        self.path_of(made.record.file).write_bytes(made.model.SerializeToString())

    def record_graph(self, contract: Contract, graph: PreparedGraph) -> None:
        """It takes the place of an earlier one of its kind."""
        by_kind = {GraphKind.of(earlier): earlier for earlier in self.preparation(contract).graphs}
        by_kind[GraphKind.of(graph)] = graph
        self.update(contract, graphs=tuple(by_kind.values()))

    def add_table(self, table: CalibrationTable) -> str:
        """Returns its file's name."""
        return self._write_table(table_bytes(table))

    def tables_for(self, fingerprint: str) -> list[str]:
        """The table files of one model, size and preprocessing, the latest first."""
        return [name for name in reversed(self.tables) if name.startswith(_table_prefix(fingerprint))]

    def make_latest(self, table_file: str) -> None:
        if table_file in self.tables:
            self.tables.remove(table_file)
        self.tables.append(table_file)

    def delete_unrecorded_files(self) -> None:
        recorded_files = list(self.tables)
        for preparation in self.preparations.values():
            recorded_files += _graph_files(preparation)
        recorded_paths = {self.path_of(file) for file in recorded_files}
        folder = self.path_of(PREPARED)
        for path in set(folder.iterdir()) - recorded_paths:
            path.unlink()
        if not recorded_paths:
            folder.rmdir()

    def _write_table(self, contents: bytes) -> str:
        fingerprint = msgspec.json.decode(contents)["model_sha256"]
        contents_hash = hashlib.sha256(contents).hexdigest()[:_HASH_DIGITS]
        table_file = f"{_table_prefix(fingerprint)}{contents_hash}.json"
        self.path_of(table_file).write_bytes(contents)
        self.make_latest(table_file)
        return table_file


def _graph_files(preparation: Preparation) -> list[str]:
    """A graph that was refused has a record, but no file."""
    return [graph.file for graph in preparation.graphs if not graph.refusal]


def _table_prefix(fingerprint: str) -> str:
    return f"{PREPARED}/table-{fingerprint[:_HASH_DIGITS]}-"
