"""Any set on the hub, read as a user's file is."""

from pathlib import Path
from urllib.parse import quote

from disrouter.config import Data
from disrouter.tasks.hub_splits import HubSplit
from disrouter.tasks.user_file import FileTask


class HubTask(FileTask):
    """A task whose rows are a data set on the Hugging Face hub."""

    def _downloads(self) -> list[HubSplit]:
        return list(self._splits().values())

    def _sources(self, data: Data) -> list[tuple[str | None, Path, str]]:
        splits = self._splits()
        # With no test split, the training split is divided at random, as a single file is.
        whole = set(splits) == {"train"}
        return [
            (None if whole else role, split.locate(data.root), f"{split.hub_id} ({split.split})")
            for role, split in splits.items()
        ]

    def _splits(self) -> dict[str, HubSplit]:
        own = self.settings
        names = own.splits or {"train": "train", "test": "test"}
        version = quote(own.subset or "default", "") + f"@{quote(own.revision or 'main', '')}"
        if not self.fitted_on and "test" in names:
            names = {"test": names["test"]}
        splits: dict[str, HubSplit] = {}
        for role, name in names.items():
            path = f"hub/{own.hub}/{version}/{quote(name, '')}.parquet"
            splits[role] = HubSplit(
                self.name,
                str(own.hub),
                own.subset,
                name,
                own.revision,
                path,
                is_read=self._may_read,
            )
        return splits
