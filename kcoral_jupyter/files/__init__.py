"""Keep the notebook's project and the server's copy of it in step, and destroy no work.

The problem
-----------
A remote cell must read the files that it would read on the laptop, and a later local cell must read
what the remote one wrote. A project can be far larger than the link can carry before each cell. It
holds files that must never leave the laptop, and others that exist nowhere else.

Why the obvious ways fail
-------------------------
Copying the folder before a cell and back after it makes each cell wait for bytes that it does not
read, and overwrites what the user has edited meanwhile. Mounting the laptop's folder on the worker
makes every read a round trip, and stops a training run when the laptop sleeps. Two-way sync between
equals carries a purge of the server's disk to the laptop as so many deletions.

So the laptop has the original, and the copy is a cache plus results.

Who knows what
--------------
The notebook decides, and the worker keeps the record. For each path, the record has what the copy
holds, who put it there, and the version that both sides last had, which is called *agreed*. All of
a copy's workers share the record, under a lock. The worker reports changes to the record, and the
notebook gives each path's three versions to one pure function, `decide`. A change in the copy is a
*result* if a session's code can have made it, and *damage* if not.

Before each remote cell, the notebook uploads what the user has edited, *prefetches* new files
within a budget, and says which other paths are *absent*. The worker then scans the copy, and asks
the notebook first if the copy was damaged or another notebook has uploaded something. So the worker
holds no outdated file, and an ordinary cell costs no extra round trip. A cell that uses an absent
path waits while that is uploaded. Results are *downloaded* within a budget as they appear, and the
rest when a local cell uses them.

Invariants
----------
1. Unless the user forces it, only a result changes the laptop, and only where the laptop still has
   the agreed version. Damage is mended from the laptop. If both sides have changed a path, neither
   is touched.
2. Each side checks again just before it changes a file, since a decision ages while bytes travel:
   the worker that it has reported the path's last change, the notebook that `decide` still agrees.
3. An upload is entered in the record before it is made, so a crash cannot pass half of one off as a
   result. A result counts as agreed only once the notebook has confirmed it, so a download that
   was cut off is simply made again.
4. The user's own content goes to the trash before sync deletes or replaces it. If the trash cannot
   take it, the file stays.
5. Only a whole file replaces a finished one. A moved file's old name goes once the new one is safe.
6. What `privacy` withholds moves only when the user names it.

An example
----------
                                            agreed  laptop  copy
    The user writes `cfg.yaml`                -       A       -           SEND
    A remote cell starts                      A       A       A           AGREE
    The cell rewrites the file                A       A       B, a result FETCH, with A to the trash
    The notebook confirms the download        B       B       B           AGREE
    The server's disk is purged               B       B       -, damage   SEND, and no deletion

Had the user saved a version C during the cell, the third line would be a CONFLICT.

Where things are
----------------
    one side's disk      `folder` names and describes files, and `index` finds what has changed
    the decision         `decide`, whose answers `sync_state` keeps up to date
    when files move      `uploads` and `downloads`, within the limits of `selection` and `privacy`
    how they move        `payload` reads them and `writer` places them. Only `laptop_writer` and
                         `trash` change the user's files
    what a cell uses     `access_hook` sees Python's use, and `path_literals` guesses other code's
    on the worker        `project_copy` scans, `origins` tells results from damage,
                         `record` stores the record, and `copy_writer` places uploads

Threads
-------
In the notebook, the objects of this package have no locks and start no threads. They belong to the
session's `FileSync`, and whichever thread holds its lock may use them: the main thread, one that
follows a background cell, or a thread of the user's that opens a file. On the worker they belong to
`ProjectCopy`, whose lock also keeps out the copy's other workers. The main thread takes it before
and after a cell, the thread for files about once a second, and any thread of a cell's when it needs
a path. No thread on the worker waits for the notebook while it holds that lock. Both locks suspend
`access_hook`, so that sync does not take its own reads and writes for a cell's.
"""

LISTING = "?*"
"""The end of a pattern that asks for the names in a folder, and for nothing below them."""
