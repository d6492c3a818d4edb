"""Training, validation and test data, checked once and then left alone."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._checks import flag
from workbench._data.byte_inputs import holds_bytes
from workbench._data.encoders import AnyEncoder
from workbench._data.npz_file import is_name_pair, read_arrays
from workbench._data.part import Part, Parts, Samples, checked_pair, checked_part, with_input_type_of
from workbench._data.recordings.arrays import parts_from_arrays
from workbench._data.recordings.clips import parts_from_folder
from workbench._data.recordings.logs import parts_from_log
from workbench._data.signals.clock import log_table
from workbench._data.signals.log_mel import LogMel
from workbench._data.source_code import FileCall
from workbench._data.splitting.groups import detect_groups, given_groups
from workbench._data.splitting.splitter import SplitOptions
from workbench._data.table_parts import drop_choices, encode_table, target_list
from workbench._data.tables.table import frame_table
from workbench._data.targets import MULTILABEL, classes_to_json, resolve_task
from workbench._data.task_spec import TaskSpec, column_names, spec_for
from workbench._extras import pd
from workbench._forking import cached_property
from workbench._notices import counted


class Dataset:
    """Training, validation and optional test data, which is checked once and is read-only from then on.

    This constructor takes arrays. Other kinds of data have their own: `from_frame`, `from_csv`, `from_npz`,
    `from_audio` and `from_recordings`.

    In training data, uint8 means value / 255, and any other type is used as it is. The validation and test parts are
    read like the training part, whatever integer type they have. An array in memory is copied, so that editing it later
    changes nothing.

    A memory-mapped array is never copied. If a share of it is set aside, the `x` of each part is a lazy selection of
    rows, which has `shape`, `dtype` and `len`. Indexing it reads the rows that you ask for, and `np.asarray` or a
    method such as `mean` reads them all. In another process the data set maps the same path again, and raises
    `ValueError` if that file is missing or a sample of its rows differs.

    The split is stratified by class, by rarest label or by quantile of the target, and each class keeps a training row.
    Without `groups`, the data set looks for related samples, and its printed form says if it has found any:

    - Identical samples stay in one part. A table's rows are compared by the columns that become inputs.
    - Windows that are linked by overlaps count as one recording, which stays in one part. They are found at any stride,
      with channels first or last, in flattened samples, and in a table's lag columns. Rows in the order of time must
      share at least two steps. Shuffled rows must share enough changes of value to rule out chance: two steps of a
      float signal, or more of a coarse one. Silence, blank borders and a signal that repeats exactly link nothing.
    - Windows that were normalised, standardised by column or tapered after they were cut are found only if the rows are
      in the order of time and share at least seven steps.
    - A recording that holds over 40% of a class is divided into stretches of time, and the windows that span a border
      are left out. If it is too short for that, the data is refused.
    - Data that has only a few combinations of discrete values, as XOR has, is split row by row, because new data has
      the same combinations. This holds for up to 200 combinations that repeat about as often as chance predicts.

    Args:
        x: The inputs, of shape (samples, features) or (samples, ...spatial axes, channels). It is a list, or an array
            of any layout and any real type.
        y: The label or the targets of each sample. See `task`.
        validation: The share of the samples to set aside for validation, between 0 and 1. Or an `(x, y)` pair, which is
            taken as it is.
        test: A share or an `(x, y)` pair that training never sees, or None for no test part.
        groups: A value for each sample, such as its person, machine or day. Each group lies wholly in one part, and the
            shares and classes are met as closely as whole groups allow. A warning names a class that could not reach a
            part. With `groups`, no other related samples are looked for.
        task: With "classification", `y` has a label for each sample. With "multilabel", it is (samples, labels) of 0
            and 1. With "regression", it holds numbers of any type, as (samples,), (samples, targets) or maps such as a
            U-Net gives. With None, strings, booleans and up to 20 distinct whole numbers are classes, and fractional
            numbers are a regression. Other labels could be either, and are refused.
        seed: The seed of the split.
        scale_targets: Whether a regression trains on targets that are standardised by the training rows, each target or
            channel of a map by itself. None does so if a target has a mean or a standard deviation over 20, or a
            deviation under 0.05. None also fits the scale to what a final `ReLU` or `Sigmoid` can reach, and never
            scales for a model that ends in a softmax. Training and all losses are on that scale, and a saved run
            resumes on the scale that it had. Predictions, metrics and exports are in the targets' own units.

    Raises:
        TypeError: If `x` does not hold real numbers, or an option has the wrong type.
        ValueError: If a value is NaN or infinite (the message gives its position), the shapes do not match, the task
            cannot be told from the labels, or there are too few samples or groups to fill every part.

    Example:
        >>> data = Dataset([[0, 1, 2]] * 10, ["cat", "dog"] * 5)
        >>> data.input_shape, data.classes.tolist(), data.validation[1].tolist()
        ((3,), ['cat', 'dog'], ['cat', 'dog'])
    """

    # The expression that rebuilds the data set, for generated code.
    _source_code: str | FileCall | None = None

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        validation: Any = 0.2,
        test: Any = None,
        groups: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
    ) -> None:
        scale_targets = _checked_scale_targets(scale_targets)
        options = SplitOptions(validation, test, groups, seed)
        whole = checked_part(x, y, "x", "y")
        task = resolve_task(task, whole.labels, "y", likely_quantities=bool(scale_targets))
        names = column_names(y) if task == MULTILABEL else None
        splitter = options.splitter(whole.labels, "y", task)
        if groups is None:
            split = splitter.split(detect_groups(whole.pair[0]) if splitter.shares else None)
        else:
            user_groups = given_groups(groups, len(whole.labels))
            split = splitter.split(user_groups)
            whole.groups = user_groups.of_row

        def own_part(rows: NDArray[np.intp]) -> Part:
            return whole.take(rows) if splitter.shares else whole.snapshot()

        def other_part(pair: Any, role: str) -> Part:
            return with_input_type_of(checked_pair(pair, role, whole, names), pair[0], x)

        self._assemble(Parts(*options.parts(split, own_part, other_part), task, None, names, scale_targets, split.note))

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        target: Hashable | Sequence[Hashable],
        *,
        drop: Iterable[Hashable] = (),
        window: int | None = None,
        stride: int | None = None,
        validation: Any = 0.2,
        test: Any = None,
        groups: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
    ) -> Self:
        """Make a data set that predicts one or more columns of a DataFrame from its other columns.

        Column names match whatever their letter case, spaces and underscores. The `encoder` is learnt from the training
        rows only, and treats each column by what it holds:

        - Numbers and booleans give one standardised input. A missing value is filled with the median. Numbers with a
          stray word among them are an error that names the row.
        - Text, the dtype `category`, and a few common values of which some are not numbers (1, 2, 3+) give one input
          for each category. A missing value is filled with the commonest category, and an unknown one sets no input.
          Numbers that are mixed with five or more codes, such as `PC 17599`, count as text.
        - Text that has over 100 distinct values or seldom repeats is left out, as are datetimes and empty columns.
        - Distinct whole numbers under a name such as `id`, `customer_id` or `index` are left out.
        - A row counter is left out under any name, because it gives away the classes of a sorted table.

        In a table of over 20 rows, a column is a counter if its values are evenly spaced and do not repeat, in the
        whole table or within each class. It may have gaps or a clock's jitter, and whole numbers and clock times may be
        in any order. A measurement can lie on an even grid too, so the only inputs of a regression are kept. Fractions
        such as `np.linspace` gives are kept as well, unless the table has other inputs, the task has classes, and
        either the rows are sorted by class or the column is named as a time.

        Warnings count the values that were filled and the rows that were dropped for having no target. They also name
        each column that was left out, each unknown category, and categories that look alike (`Yes` and `yes`). The data
        set keeps the table's cells beside the encoded rows, so that a network with another encoder can read them.

        With `window`, the table is a sensor log. Its rows are time steps and its columns of numbers are channels, and
        it is cut into windows and split as in `from_recordings`. The rows are never resampled. These rules then apply:

        - A column of times is not a channel. It is found by its type, by text such as `12:30:05`, or by a name such as
          `time`, `t` or `millis` if its numbers are in order. An index of times counts too. A column of times that is
          named in `drop` is not read at all.
        - No window spans a gap, which is a step in time of over five times the usual one, or a row with no label. A
          piece between gaps that is shorter than a window is left out.
        - A new recording begins where the group changes or the clock starts again.
        - A log with the newest row first, or with several groups' rows in turn, is put in order. Groups that take turns
          in packets of eight rows or more need a column of times. Times in no order at all are refused.
        - Without `groups`, a log is refused if a column of text or an identifier shows that several devices or sensors
          take turns in it.
        - A missing value is filled with the channel's value before it. After half a window with no value, the rest of
          the hole is a gap.
        - Text, row counters and identifiers such as `subject_id` are left out.

        Args:
            frame: The table, of at most 10,000 columns. A column may have 100 categories, or 1,000 with the dtype
                `category`. The encoded inputs may take 4 GiB.
            target: The name of the column to predict. A label may have 200 characters. For a regression or a
                multi-label task it may be a list of names, and a row then needs a value in each. Where a DataFrame is
                later given as `y`, these columns are found in it by name.
            drop: The names of columns to leave out. It may also be a dict such as `{"hour": False}`, in which True
                drops a column, and False keeps a column of numbers that looks like a counter or an identifier.
            window: The number of rows in a window of a sensor log, or None if each row is a sample.
            stride: The number of rows from the start of one window to the next. None means half a window.
            validation: A share of the rows, a second DataFrame with the same columns, or a `(DataFrame, y)` pair. For a
                sensor log it is a share or a second log.
            test: The same for a part that training never sees, or None for no test part.
            groups: The name of a column, which is then not an input, or a value for each row. Each group lies wholly in
                one part, so a second table that has one of the same groups is refused.
            task: "classification", "multilabel", "regression", or None to tell it from the target as `Dataset` does.
            seed: The seed of the split.
            scale_targets: Whether a regression trains on standardised targets. None decides as `Dataset` does.

        Returns:
            The data set, whose `encoder` encodes new rows or a new log in the same way.

        Raises:
            TypeError: If `frame` is not a DataFrame, or an option has the wrong type.
            ValueError: If a named column is missing, a cell cannot be read, no column is left as an input, the table is
                over a limit, or it cannot be split as asked.
        """
        read = frame_table if window is None else log_table
        table = read(frame, "frame")
        is_one_name = isinstance(target, tuple) and target in list[Any](frame.columns)
        targets = [target] if is_one_name else target_list(target)
        options = SplitOptions(validation, test, groups, seed)
        scale = _checked_scale_targets(scale_targets)
        encode = _table_reader(window, stride)
        return cls._from_parts(encode(table, targets, drop_choices(drop), options, task, scale, read))

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        target: str | int | Sequence[str | int],
        *,
        drop: Iterable[str | int] = (),
        window: int | None = None,
        stride: int | None = None,
        header: bool | None = None,
        sep: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        validation: Any = 0.2,
        test: Any = None,
        groups: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
    ) -> Self:
        """Make a data set from a CSV file, as a spreadsheet, a program or a person saved it.

        The columns are encoded as in `from_frame`, which also describes sensor logs. These need no option:

        - Any line ends, empty rows, unnamed empty columns, and spaces around cells.
        - Double or single quotes around a cell. An apostrophe in other text stays.
        - Rows that begin with a name that the header lacks, as R writes them. The names are left out.
        - Numbers with thousands marks or a currency sign, `12%` for 0.12, and `(5)` for -5.
        - Missing values that are empty, `NA`, `N/A`, `NaN`, `null` or `?`, and among numbers also `None` or `-`. Among
          codes such as `EU`, `NA` is a code.
        - A last row called `Total` or `Average`. It is dropped with a warning if its numbers are the sums or the means,
          but for rounding. Otherwise it is a sample.
        - A misspelt label, which differs from another only in case, spaces or a full stop. It is read as the other
          label if it occurs once, or is at most a twentieth as common. Two common spellings are refused, unless
          `task="classification"` keeps them both.

        Args:
            path: The file, of at most 1 GiB. It is read whole, and needs several times its size in memory.
            target: The name of the column to predict, or a list of names for a regression or a multi-label task.
            drop: The names of columns to leave out, or a dict as in `from_frame`.
            window: The number of rows in a window of a sensor log, or None if each row is a sample.
            stride: The number of rows from the start of one window to the next. None means half a window.
            header: With None, the header is the first row among the first 100 that names the target, and titles above
                it are skipped. With True, it is the table's first row, whatever that looks like. With False, the
                columns are named 0, 1, 2 and so on, for `target` and `drop` too, and no title is skipped.
            sep: The separator, as one ASCII character. A space means columns that are aligned with spaces and tabs, in
                which text with a space must be quoted. None detects a comma, a semicolon, a tab, a bar or aligned
                columns.
            decimal: The decimal mark, "." or ",", which is the same in all columns. None detects it.
            encoding: The text encoding, such as "cp1251". None detects UTF-8 and UTF-16 with or without a byte-order
                mark, and UTF-32 with one. It reads a file that is not Unicode from start to end as Windows-1252. With
                "utf-8", such a file is refused at its first line that is not UTF-8.
            validation: A share of the rows, the path of a second file, a DataFrame or a `(DataFrame, y)` pair. A second
                file is read with the same options.
            test: The same for a part that training never sees, or None for no test part.
            groups: The name of a column, which is then not an input, or a value for each row. Each group lies wholly in
                one part.
            task: "classification", "multilabel", "regression", or None to tell it from the target as `Dataset` does.
            seed: The seed of the split.
            scale_targets: Whether a regression trains on standardised targets. None decides as `Dataset` does.

        Returns:
            The data set, whose `encoder` encodes the rows of a DataFrame in the same way.

        Raises:
            FileNotFoundError: If there is no such file.
            TypeError: If an option has the wrong type.
            ValueError: For the causes that `from_frame` lists, if the file is too large, or if it could be read in two
                ways. The message then names the line. Examples are a header that looks like data, a row with too few or
                too many cells, a quote left open, two decimal marks or units, and `1.250` in a file of semicolons where
                no other number shows which mark is decimal.
        """
        from workbench._data.csv.reader import CsvReader  # It would slow the start of every program that reads no CSV.

        targets = target_list(target)
        choices = drop_choices(drop)
        dropped = [name for name, choice in choices.items() if choice]
        unread = [*dropped, groups] if isinstance(groups, str | int) else dropped
        reader = CsvReader(targets[0], unread, header, sep, decimal, encoding)
        options = SplitOptions(validation, test, groups, seed)
        scale = _checked_scale_targets(scale_targets)
        encode = _table_reader(window, stride)
        data = cls._from_parts(encode(reader.read(path), targets, choices, options, task, scale, reader.read_other))
        arguments: dict[str, Any] = {
            "target": targets[0] if isinstance(target, str | int) else targets,
            "groups": groups,
        }
        arguments |= {"drop": dropped if all(choices.values()) else choices, "window": window, "stride": stride}
        arguments |= {"header": header, "sep": sep, "decimal": decimal, "encoding": encoding}
        arguments |= {
            "validation": validation,
            "test": test,
            "task": task,
            "seed": seed,
            "scale_targets": scale_targets,
        }
        data._source_code = FileCall.of(cls.from_csv, path, **arguments)  # noqa: SLF001
        return data

    @classmethod
    def from_npz(
        cls,
        path: str | os.PathLike[str],
        *,
        x: str = "x",
        y: str = "y",
        validation: Any = 0.2,
        test: Any = None,
        groups: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
    ) -> Self:
        """Make a data set from named arrays in a NumPy .npz file.

        The arrays are read as `Dataset` reads them. Each may take 4 GiB, which is checked before its data is read.

        Args:
            path: The file.
            x: The name of the array of inputs.
            y: The name of the array of labels or targets.
            validation: A share of the samples, an `(x, y)` pair of arrays, or a pair of names in the same file such as
                `("x_val", "y_val")`.
            test: The same for a part that training never sees, or None for no test part.
            groups: The name of an array that has each sample's group, or those values themselves.
            task: "classification", "multilabel", "regression", or None to tell it from the labels as `Dataset` does.
            seed: The seed of the split.
            scale_targets: Whether a regression trains on standardised targets. None decides as `Dataset` does.

        Returns:
            The data set.

        Raises:
            FileNotFoundError: If there is no such file.
            TypeError: For the causes that `Dataset` lists.
            ValueError: For the causes that `Dataset` lists, if the file is damaged, or if an array is missing or too
                large. An array of Python objects is refused too, because nothing is ever unpickled.
        """
        inputs, labels = read_arrays(path, (x, y))
        parts = {"validation": validation, "test": test}
        options: dict[str, Any] = {"task": task, "seed": seed, "scale_targets": scale_targets}
        arrays: dict[str, Any] = {
            name: read_arrays(path, pair) if is_name_pair(pair) else pair for name, pair in parts.items()
        }
        arrays["groups"] = read_arrays(path, [groups])[0] if isinstance(groups, str) else groups
        data = cls(inputs, labels, **arrays, **options)
        data._source_code = FileCall.of(cls.from_npz, path, x=x, y=y, groups=groups, **parts, **options)
        return data

    @classmethod
    def from_recordings(
        cls,
        recordings: Iterable[ArrayLike],
        labels: Iterable[Any],
        *,
        window: int,
        stride: int | None = None,
        features: LogMel | None = None,
        validation: Any = 0.2,
        test: Any = None,
        groups: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
    ) -> Self:
        """Make a data set of the windows that are cut from recordings, which are given as arrays.

        Window k of a recording covers the time steps from `k * stride` up to `k * stride + window`. A window that spans
        two labels is left out, and a regression takes the target of a window's last step. A recording that is shorter
        than a window is centred, and padded with silence or with each channel's mean. The inputs are standardised from
        the training part: each channel by itself, or all bands of the features with one mean and one scale.

        No time step lies in two parts, unless your own validation or test data repeats it. Without `groups`, a
        recording lies wholly in one part, and so do its exact copies. Recordings that have one length, are shorter than
        two windows and overlap count as the recording that they were cut from. If a recording holds over 80% of a
        class, or there are too few to fill the parts, such a recording is divided in time for each class, and the
        windows that span a border are left out.

        Windows that overlap share their recording's memory. The `x` of each part is then a lazy selection of rows, as
        `Dataset` describes for a memory-mapped array.

        Args:
            recordings: A list of arrays of shape (time,) or (time, channels), of any lengths. int16 means value /
                32,768.
            labels: For each recording, one label or an array with a label for each time step.
            window: The number of time steps in a window, at most 16,777,216.
            stride: The number of time steps from the start of one window to the next, with the same limit. None means
                half a window. With `features` it must be a whole number of their hops.
            features: A `LogMel` that turns each window of one channel into a spectrogram, or None for the values
                themselves.
            validation: The share to set aside for validation, or a `(recordings, labels)` pair.
            test: The same for a part that training never sees, or None for no test part.
            groups: A value for each recording, such as its person. Each group lies wholly in one part.
            task: "classification", "multilabel", "regression", or None to tell it from the labels as `Dataset` does.
            seed: The seed of the split.
            scale_targets: Whether a regression trains on standardised targets. None decides as `Dataset` does.

        Returns:
            The data set, whose `encoder` cuts a new recording in the same way.

        Raises:
            TypeError: If `recordings` or `labels` is not a list, or an option has the wrong type.
            ValueError: If a recording is empty or not finite, the recordings differ in their channels or units, the
                labels do not match them, the window or the stride does not suit the features, or the data cannot be
                split as asked.

        Example:
            >>> recordings = np.random.default_rng(0).normal(size=(10, 500, 3))
            >>> Dataset.from_recordings(recordings, ["rest", "walk"] * 5, window=100)
            <Dataset: 72 train, 18 validation; inputs (100, 3); 2 classes; split by 10 recordings>
        """
        options = SplitOptions(validation, test, groups, seed)
        scale = _checked_scale_targets(scale_targets)
        return cls._from_parts(parts_from_arrays(recordings, labels, window, stride, features, options, task, scale))

    @classmethod
    def from_audio(
        cls,
        folder: str | os.PathLike[str],
        *,
        seconds: float = 1.0,
        every: float = 0.1,
        labels: Callable[[Path], Any] | None = None,
        groups: Callable[[Path], Any] | None = None,
        features: LogMel | None = None,
        validation: Any = 0.2,
        test: Any = None,
        task: str | None = None,
        seed: int = 0,
        scale_targets: bool | None = None,
        progress: bool = True,
    ) -> Self:
        """Make a data set with one window from each sound file in a folder and the folders below it.

        It reads WAV of any sample width, FLAC, Ogg, MP3, AIFF, AU and CAF, with suffixes in upper or lower case. Stereo
        is mixed to one channel. One file may take 4 GiB as float32. Hidden files and files of other kinds are ignored,
        and a warning names those in formats such as M4A, which you must convert. Another warning names silent clips.

        Args:
            folder: The folder of sound files.
            seconds: The length of a window. A shorter clip is centred in silence, and a longer one gives its loudest
                window.
            every: The time in seconds between the answers of `Network.scan` and of a stream on a device. It is rounded
                to whole hops of the features.
            labels: A function that gives the label of a file's `Path`. With None, the label is the name of the file's
                folder, and a file that lies beside the classes' folders is left out with a warning.
            groups: A function that gives the group of a file's `Path`. Each group lies wholly in one part. Give the
                speaker as the group, or the score will say little about other speakers.
            features: A `LogMel`. Files at another sample rate are converted to its rate. None means a `LogMel` at the
                files' commonest rate, with no band above half their lowest rate.
            validation: The share to set aside for validation, or another folder.
            test: The same for a part that training never sees, or None for no test part.
            task: "classification", "multilabel", "regression", or None to tell it from the labels as `Dataset` does.
                The names of folders are classes.
            seed: The seed of the split.
            scale_targets: Whether a regression trains on standardised targets. None decides as `Dataset` does.
            progress: Whether a read that takes over a second counts its files on the screen.

        Returns:
            The data set. Its inputs have the shape (frames, bands), and its `encoder` prepares new sound in the same
            way.

        Raises:
            FileNotFoundError: If there is no such folder.
            TypeError: If `labels` or `groups` is not a function, or another option has the wrong type.
            ValueError: If the folder has no sound files or only one class, `labels` or `groups` fails for a file, or
                the data cannot be split as asked. One error also names the files that are empty, damaged or cut short,
                except that an MP3 file is read as far as it goes.
        """
        options = SplitOptions(validation, test, groups, seed)
        scale = _checked_scale_targets(scale_targets)
        shows = flag("progress", progress)
        data = cls._from_parts(parts_from_folder(folder, seconds, every, labels, features, options, task, scale, shows))
        arguments: dict[str, Any] = {"seconds": seconds, "every": every, "labels": labels, "features": features}
        arguments |= vars(options) | {"task": task, "scale_targets": scale_targets}
        data._source_code = FileCall.of(cls.from_audio, folder, **arguments)  # noqa: SLF001
        return data

    @property
    def train(self) -> tuple[Any, NDArray[Any]]:
        """The training part, as a read-only `(x, y)` pair in which `y` holds your own labels."""
        return self._train.pair

    @property
    def validation(self) -> tuple[Any, NDArray[Any]]:
        """The part that is scored after each superbatch, as a read-only `(x, y)` pair."""
        return self._validation.pair

    @property
    def test(self) -> tuple[Any, NDArray[Any]] | None:
        """The part that is kept for a last evaluation, as a read-only `(x, y)` pair, or None."""
        return None if self._test is None else self._test.pair

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(self._train.source.shape[1:])

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels in the order of a network's outputs, or None for a regression.

        They are sorted. For multi-label data they are the names of the label columns, or else their positions.
        """
        return self._spec.classes

    @property
    def encoder(self) -> AnyEncoder | None:
        """The encoder that turns a table's rows or a recording into inputs, or None if the data came as arrays.

        Call it with a DataFrame or a recording. It is saved with every network that is trained on this data.
        """
        return self._encoder

    def __repr__(self) -> str:
        parts = {"train": self._train, "validation": self._validation, "test": self._test}
        rows = ", ".join(f"{len(part.labels):,} {name}" for name, part in parts.items() if part is not None)
        if self.classes is None:
            task = "regression" + (", scaled" if self._spec.scaling else "")
        elif self._spec.is_multilabel:
            task = f"multi-label, {counted(len(self.classes), 'label')}"
        else:
            task = f"{len(self.classes)} classes"
        note = f"; {self._split_note}" if self._split_note else ""
        return f"<Dataset: {rows}; inputs {self.input_shape}; {task}{note}>"

    def __getstate__(self) -> dict[str, Any]:
        # Samples would carry a second copy of the inputs, and a mapped file's whole content.
        state = {name: value for name, value in vars(self).items() if not isinstance(value, Samples)}
        return state | {"_variants": {}}

    @classmethod
    def _from_parts(cls, parts: Parts) -> Self:
        """A data set over checked arrays that nobody else holds."""
        data = cls.__new__(cls)
        data._assemble(parts)  # noqa: SLF001
        return data

    def _assemble(self, contents: Parts) -> None:
        train, validation, test, task, encoder, target_names, scale_targets, split_note = contents
        self._split_note = split_note
        self._train = train
        self._validation = validation
        self._test = test
        self._encoder = encoder
        parts = {"y": train, "validation y": validation, "test y": test}
        labels = [(name, part.labels) for name, part in parts.items() if part is not None]
        byte_inputs = encoder is None and holds_bytes(train.source, train.source_rows)
        self._spec = spec_for(task, labels, target_names, scale_targets).with_byte_inputs(byte_inputs)
        self._token = secrets.token_hex(16)
        self._variants: dict[Hashable, Dataset] = {}

    def _variant(self, key: Hashable, changes: Callable[[], dict[str, Any]]) -> Dataset:
        """A data set that differs in some attributes. It is made once for each key, as studies ask for it often."""
        if key not in self._variants:
            data = copy.copy(self)
            vars(data).pop("_fingerprint", None)
            vars(data).update(changes(), _token=secrets.token_hex(16))
            self._variants.setdefault(key, data)
        return self._variants[key]

    @cached_property
    def _train_samples(self) -> Samples:
        return self._samples(self._train)

    @cached_property
    def _validation_samples(self) -> Samples:
        return self._samples(self._validation)

    def _samples(self, part: Part) -> Samples:
        return Samples(part.source, part.source_rows, self._spec.encode(part.labels))

    @cached_property
    def _fingerprint(self) -> str:
        """A digest of all that training reads. Saved runs hold it, so the recipe must never change."""
        digest = hashlib.sha256(json.dumps([self._spec.task, classes_to_json(self.classes)]).encode())
        for part, samples in (self._train, self._train_samples), (self._validation, self._validation_samples):
            part.add_inputs_to(digest)
            digest.update(samples.targets.tobytes())
        return digest.hexdigest()


def _table_reader(window: int | None, stride: int | None) -> Callable[..., Parts]:
    """What makes the parts of a table: row by row, or with a window as a sensor log."""
    if window is not None:
        return partial(parts_from_log, window=window, stride=stride)
    if stride is not None:
        raise ValueError(f"stride ({stride!r}) is the distance between windows; pass window= too")
    return encode_table


def _checked_scale_targets(scale_targets: object) -> bool | None:
    return None if scale_targets is None else flag("scale_targets", scale_targets)


def samples_of(data: Dataset) -> tuple[Samples, Samples]:
    """The training and the validation samples, as engines read them."""
    return data._train_samples, data._validation_samples  # noqa: SLF001


def samples_for_test(data: Dataset) -> Samples | None:
    """The test samples, as engines read them."""
    return None if data._test is None else data._samples(data._test)  # noqa: SLF001


def is_split_by_groups(data: Dataset) -> bool:
    """Whether the split is one that earlier releases made otherwise."""
    return bool(data._split_note) and data._train.windows is None  # noqa: SLF001


def spec_of(data: Dataset) -> TaskSpec:
    return data._spec  # noqa: SLF001


def class_counts_of(data: Dataset | UnloadedData) -> list[int]:
    """How many training samples have each class or label."""
    if isinstance(data, UnloadedData):
        return data.class_counts
    targets = samples_of(data)[0].targets
    count = len(np.asarray(data.classes))
    counts = targets.sum(axis=0) if targets.ndim == 2 else np.bincount(targets, minlength=count)
    return list(counts.tolist())


def token_of(data: Dataset) -> str:
    """An id that a data set shares with its copies, in any process. Unlike a fingerprint, it costs nothing."""
    return data._token  # noqa: SLF001


def fingerprint_of(data: Dataset) -> str:
    return data._fingerprint  # noqa: SLF001


def source_code_of(data: Dataset) -> str | None:
    return None if (code := data._source_code) is None else str(code)  # noqa: SLF001


@dataclass(frozen=True, eq=False, repr=False)
class UnloadedData:
    """A placeholder for the `Dataset` of a run that was loaded without it. Asking it for samples is an error."""

    input_shape: tuple[int, ...]
    _spec: TaskSpec
    encoder: AnyEncoder | None
    train_size: int
    _fingerprint: str
    class_counts: list[int]
    """The training samples of each class; empty unless the loss needs them."""
    _source_code: str | None = None

    def __repr__(self) -> str:
        return f"<data not loaded: {self.train_size} training samples of shape {self.input_shape}>"

    @property
    def classes(self) -> NDArray[Any] | None:
        return self._spec.classes

    def refuse(self) -> NoReturn:
        raise ValueError("this run was loaded without its data; to train it, open it with load_run(path, data)")

    train = validation = test = _train_samples = _validation_samples = property(refuse)
