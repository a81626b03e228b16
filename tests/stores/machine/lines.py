"""Order lines and debounce lines, as plain lists. A member is a task, or a cancelled lease."""

from collections import defaultdict

from tests.stores.machine.values import Claim


class Lines:
    def __init__(self):
        self.members = defaultdict(list)  # by `Task.order_line` or `Task.debounce_line`

    def join(self, task, line):
        if line:
            self.members[line].append(task)

    def leave(self, member, *lines):
        for line in lines:
            if member in self.members[line]:
                self.members[line].remove(member)

    def hand_over(self, claim):
        for line in claim.task.lines:
            self.members[line] = [claim if member is claim.task else member for member in self.members[line]]

    def holds(self, task, line):
        return task in self.members[line]

    def last(self, line):
        """The last task in the line. None if it is empty, or ends with a cancelled lease."""
        members = self.members[line]
        return members[-1] if members and not isinstance(members[-1], Claim) else None

    def blocker(self, task):
        """The task that is first in a line in which this one is not, or whose cancelled lease is."""
        for line in task.lines:
            if task in self.members[line][1:]:
                first = self.members[line][0]
                return first.task if isinstance(first, Claim) else first
        return None

    def waited_for(self, task, cancelled_leases):
        """The tasks that the search for a cycle takes to be parents of this one."""
        firsts = [first for line in task.lines if not task.status.final for first in self.members[line][:1]]
        leases = [first.task for first in firsts if isinstance(first, Claim) and cancelled_leases]
        return [*leases, *(first for first in firsts if not isinstance(first, Claim))]

    def admit(self, tasks, seen):
        """Put tasks in their order lines as the store did, if it kept together those with one cause."""

        def position(task):
            # A task with no position has since expired, and may have been ahead of all the others.
            found = seen[task.id].order_position if task.id in seen else None
            return float("-inf") if found is None else found

        latest = {}
        for task in sorted(tasks, key=position):
            self.join(task, task.order_line)
            if task.cause and position(task) != float("-inf"):
                cause, rank = task.cause
                assert latest.get((task.order_line, cause), rank) <= rank, f"{task.id} joined out of order"
                latest[task.order_line, cause] = rank
