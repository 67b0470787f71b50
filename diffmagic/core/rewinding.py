"""Taking a stretch of writes back, and making them again in order."""

from diffmagic.core import machine
from diffmagic.core.forms import Value
from diffmagic.core.indexing import entries
from diffmagic.core.op import WRITE
from diffmagic.core.tape import Tape


class Rewind:
    """An interrupt may land anywhere: `forth` past the last row still makes every write again."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._undone: list[tuple[int, Value]] = []  # each row, and what it had written

    def back(self, start: int, end: int, unread: bool = True) -> int:
        """Undo the writes between two rows. Without `unread`, only those that a rule could notice."""
        tape = self.tape
        for index in range(min(end, tape.size) - 1, max(start, 0) - 1, -1):
            if tape.is_write(index):
                root, entry = tape.table[tape.slots[index]], int(tape.constants[index])
                self._undone.append((index, machine.load(root, entry)))
                machine.store(root, entry, tape.values[index])
            elif tape.is_general(index):
                step = tape.step(index)
                if step.op is WRITE and step.options is not None:
                    record = step.options
                    if record.old is not None and (unread or record.memory is None or record.memory.read):
                        self._undone.append((index, entries(record.target, record.key)))
                        record.target[record.key] = record.old
        return 0

    def forth(self, row: int) -> int:
        """Make the writes up to and including `row` again."""
        tape = self.tape
        while self._undone:
            index, values = self._undone[-1]
            if index > row:
                break
            if tape.is_write(index):
                machine.store(tape.table[tape.slots[index]], int(tape.constants[index]), values)
            else:
                record = tape.step(index).options
                record.target[record.key] = values
            self._undone.pop()
        return 0
