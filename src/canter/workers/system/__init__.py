"""What differs between operating systems, behind one interface.

- `anonymous_file()` and `map_file(descriptor, size, private)`: shared memory that cannot leak.
- `Link`: one end of what two processes wake each other through. `sleep_on_any` waits on several.
- `Launcher`: starts a pool's processes. Each is a `Child`, which ends with its parent, and so does all that it starts.
- `join_parent(...)`: what a child calls first, with `Launcher.start`'s last arguments.
"""

import sys

if sys.platform == "win32":
    from canter.workers.system import windows as _system
else:
    from canter.workers.system import posix as _system

anonymous_file, map_file = _system.anonymous_file, _system.map_file
sleep_on_any, join_parent = _system.sleep_on_any, _system.join_parent
Link = _system.Link
Launcher = _system.Launcher
Child = _system.Child
