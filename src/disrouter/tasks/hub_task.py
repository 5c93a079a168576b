"""Any set on the hub, read as a user's file is."""

from pathlib import Path
from urllib.parse import quote

from disrouter.config import Data
from disrouter.tasks.hub_splits import HubSplit
from disrouter.tasks.user_file import FileTask


class HubTask(FileTask):
    def files(self, data: Data) -> list[Path]:
        return [data.root / split.place for split in self._splits().values() if data.root]

    def mirror(self, folder: Path, root: Path | None) -> bool:
        for split in self._splits().values():
            split.save(folder, root)
        return True

    def _sources(self, data: Data) -> list[tuple[str | None, Path, str]]:
        splits = self._splits()
        # With no split to score, the training split is divided as a lone file is.
        whole = set(splits) == {"train"}
        return [
            (None if whole else role, split.locate(data.root), f"{split.hub_id} ({split.split})")
            for role, split in splits.items()
        ]

    def _splits(self) -> dict[str, HubSplit]:
        own = self.settings
        names = own.splits or {"train": "train", "test": "test"}
        version = quote(own.subset or "default", "") + f"@{quote(own.revision or 'main', '')}"
        return {
            role: HubSplit(
                self.name,
                str(own.hub),
                own.subset,
                name,
                own.revision,
                f"hub/{own.hub}/{version}/{quote(name, '')}.parquet",
            )
            for role, name in names.items()
            if self.fitted_on or role == "test" or "test" not in names
        }
