"""The memory, descriptors and temporary files of a process, read from Linux's /proc."""

import contextlib
import re
import resource
import statistics
from collections import Counter
from pathlib import Path

MIB = 1 << 20
MEMORY_CAP = 256 * MIB
DESCRIPTOR_CAP = 1024
# The level wanders: the allocator keeps some of what large bodies needed, and closed connections
# wait for the cycle collector. It takes some thousands of requests to get there, so a run with
# fewer in its first quarter is still warming up afterwards, and can show only a gross leak.
MEMORY_SLACK = 8 * MIB
WARM_UP_REQUESTS = 10_000
SLACK_WHILE_WARMING = 24 * MIB


class Footprint:
    def __init__(self, pid, temporary):
        resource.prlimit(pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (DESCRIPTOR_CAP, DESCRIPTOR_CAP))
        self._process, self._temporary = Path(f"/proc/{pid}"), temporary
        self._at_start = self._descriptors()
        self._at_start["/dev/null"] += 1  # libuv opens one spare with its first connection
        self.resident = []
        self.most_descriptors = 0

    def sample(self):
        status = (self._process / "status").read_text()
        self.resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) * 1024)
        self.most_descriptors = max(self.most_descriptors, self._descriptors().total())

    def figures(self):
        quarters = ", ".join(f"{each / MIB:.1f}" for each in levels(self.resident))
        most = f"{max(self.resident) / MIB:.1f} MiB and {self.most_descriptors} descriptors"
        return f"{quarters} MiB resident, by quarter; at most {most}"

    def leftovers(self):
        files = [f"the temporary file {each.name} is left" for each in self._temporary.iterdir()]
        extra = self._descriptors() - self._at_start
        return files + [f"{count} more open than at first: {kind}" for kind, count in extra.items()]

    def _descriptors(self):
        kinds = Counter()
        for each in (self._process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                kinds[re.sub(r":\[\d+\]", "", str(each.readlink()))] += 1
        # libnss-wrapper keeps one file of names open, from the first look-up on.
        return Counter({kind: count for kind, count in kinds.items() if "/hosts" not in kind})


def levels(resident):
    """The median of each quarter of the run. The first quarter is the warm-up."""
    count = len(resident)
    return [statistics.median(resident[count * n // 4 : count * (n + 1) // 4]) for n in range(4)]


def growth(resident, requests):
    _, warm, _, last = levels(resident)
    slack = MEMORY_SLACK if requests / 4 >= WARM_UP_REQUESTS else SLACK_WHILE_WARMING
    if last - warm > slack:
        yield f"memory grew from {warm / MIB:.1f} MiB after warm-up to {last / MIB:.1f} MiB"
