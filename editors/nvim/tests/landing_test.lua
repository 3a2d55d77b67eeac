-- What lands is what the user was asked about, and each refusal offers the host's remedies.
local user = require("user")
local LIST = "berth-list://"

vim.cmd("Berth create fix")
user.told("fix is ready")
vim.cmd("Berth")

user.inside("fix", "echo one >> README.md; git commit -qam One")
vim.cmd("Berth merge fix")
user.asked("Merge fix (1 commit, 1 file)")
user.inside("fix", "echo late > late; git add late; git commit -qm Late")
user.answer("Merge fix", "Merge")
user.answer("the work of fix has changed", "Show the changes")
user.told("compares it with the base")
user.equal(#vim.fn.getqflist(), 2)
vim.cmd.cclose()

user.inside("fix", "echo > .envrc; git add .envrc; git commit -qm Risk")
vim.cmd("Berth apply fix")
user.asked("Your machine may run .envrc")
user.inside("fix", "echo unseen > .envrc; git commit -qam Unseen")
user.answer("Your machine may run .envrc", "I have")
user.answer("the work of fix has changed", "Cancel")
user.equal({ user.run("git", "log", "--format=%s"), user.run("git", "status", "--short") }, { "Begin", "" })

vim.cmd("Berth merge fix")
user.answer("Merge fix", "Merge")
user.answer("Your machine may run .envrc", "I have")
user.told("fix is merged into main")
user.equal(vim.fn.readfile(".envrc"), { "unseen" })

user.inside("fix", "echo theirs > README.md; git commit -qam Theirs")
user.run("sh", "-ec", "echo ours > README.md; git commit -qam Ours")
user.inside("fix", "truncate -s 100M large.bin")
user.shows(LIST, "A large.bin not counted")
user.shows(LIST, " conflicts")
user.inside("fix", "rm large.bin")
local function update()
  vim.cmd("Berth merge fix")
  user.answer("fix conflicts with main", "Update the sandbox")
  user.shows(LIST, "unfinished merge: 1 file to solve\n  U README.md")
end
update()
vim.cmd("Berth merge fix")
user.equal(
  user.asked("middle of git merge"),
  { "Cancel", "Abort the merge: throws away the edits made since it began" }
)
user.answer("middle of git merge", "Abort")
user.told("the merge in fix is aborted")
user.equal(user.inside("fix", "cat README.md"), "theirs")
update()
user.inside("fix", "echo both > README.md")
user.press(LIST, "unfinished merge: U finishes it", "U")
user.told("fix has the latest of main")

user.inside("fix", [[printf '<<<<<<< a\nx\n=======\ny\n>>>>>>> b\n' >> late]])
vim.cmd("Berth merge fix")
user.answer("markers of a conflict in late", "Discard these files: throws away")
user.told("done in fix")
user.equal(user.inside("fix", "cat late"), "late")

-- A remedy that is a command runs in the sandbox.
user.run("sh", "-ec", "echo ours > new; git add new; git commit -qm New")
user.inside("fix", "echo theirs > new")
vim.cmd("Berth update fix")
user.answer("untracked files", "Stage them")
user.told("done in fix: Stage them")
user.equal(user.inside("fix", "git status --short new; git rm -qf new"), "A  new")

-- The revision against another branch is not that of the listing.
user.run("sh", "-ec", "git checkout -qb other; git branch -D main")
vim.cmd("Berth merge fix")
user.answer("the host has no branch", "Merge into other")
user.answer("into other?", "Merge")
user.told("fix is merged into other")
user.equal(vim.fn.readfile("README.md"), { "both" })

-- A risk that the listing did not have makes the merge ask again.
user.run("sh", "-ec", "echo '*.dat filter=tidy' > .gitattributes; git add .gitattributes; git commit -qm Filter")
vim.cmd("Berth create raw checkout=clone")
user.told("raw is ready")
user.inside("raw", "echo raw > a.dat; git add a.dat; git commit -qm Raw")
vim.cmd("Berth merge raw")
user.asked("Merge raw")
user.run("git", "config", "filter.tidy.clean", "cat")
user.answer("Merge raw", "Merge")
user.equal(user.asked("your git would have run a filter"), { "Cancel", "Accept, and merge: lands these risky files" })
user.equal(vim.fn.filereadable("a.dat"), 0)
user.answer("a.dat", "Accept")
user.told("raw is merged into other")
user.equal(vim.fn.readfile("a.dat"), { "raw" })
