-- Trust, alerts, overlaps, refusals and ports each come with what answers them.
local user = require("user")
local LIST = "berth-list://"

vim.fn.mkdir(".berth")
vim.fn.writefile({ "env = ['LANG']", "network.allow = []" }, ".berth/config.toml")
vim.cmd("Berth create one")
user.shows("berth-trust://", '.berth/config.toml:1: env = "LANG"')
user.answer("Trust", "Cancel")
vim.cmd("Berth create one")
user.answer("Trust", "Trust it")
user.told("one is ready")
vim.cmd("Berth create two checkout=clone")
user.told("two is ready")
vim.cmd("Berth")

user.inside("one", "echo one >> README.md; git commit -qam One; mkdir .vscode; echo {} > .vscode/tasks.json")
user.told("one changed .vscode/tasks.json: an editor may run what this names (:Berth diff one .vscode/tasks.json)")
user.inside("two", "echo two >> README.md; git commit -qam Two; echo file > 'a file'")
user.told("README.md is changed in")
user.shows(LIST, "also changed elsewhere")
user.equal(vim.fn.getcompletion("Berth re", "cmdline"), { "recreate", "remove", "restore" })
user.equal(vim.fn.getcompletion("Berth apply t", "cmdline"), { "two" })
user.equal(vim.fn.getcompletion("Berth apply two a", "cmdline"), { "a\\ file" })

user.press(LIST, "A a file", "a")
user.told("your tree has 1 file of two")
user.equal(user.run("git", "status", "--short", "a file", "README.md"), '?? "a file"')
vim.cmd("Berth merge one")
user.answer("Merge one", "Squash into")
user.answer("Your machine may run .vscode/tasks.json", "I have")
user.answer("tasks.json", "Go on without")
user.told("one is merged")
vim.cmd("Berth merge two")
user.answer("two conflicts with main: README.md", "Update the sandbox")
user.press(LIST, "two has conflicts", "<CR>")
user.shows("berth://two/README.md", "<<<<<<<")

user.inside("one", "curl -s http://closed.example/")
user.press(LIST, "one was kept from closed.example:80", "<CR>")
user.told("one may reach closed.example")
assert(user.run("berth", "net", "allow", "one"):find("closed.example"))

user.run("berth", "exec", "one", "--detach", "--", "socat", "TCP-LISTEN:8000,fork", "SYSTEM:echo hello")
user.press(LIST, "port 8000 not published", "<CR>")
local url = user.told("port 8000 of one is at"):match("http://%S+")
user.eventually("the browser was opened", function()
  return vim.fn.filereadable(vim.env.HOME .. "/opened") == 1 and vim.fn.readfile(vim.env.HOME .. "/opened")[1] == url
end)
user.equal(user.run("socat", "-u", "TCP:" .. url:sub(8), "-"), "hello")
vim.cmd("Berth unpublish one")
user.told("is closed")

vim.cmd("Berth recreate one")
user.answer("would lose running processes (socat)", "Recreate")
user.told("one is recreated")

-- What a sandbox writes as it stops must not have the list start it again.
user.inside(
  "two",
  [[setsid sh -c 'trap "echo x > last; sleep 0.5; exit" TERM; while :; do sleep 0.05; done' >/dev/null 2>&1 &]]
)
user.press(LIST, "two  running", "s")
user.told("two is stopped")
user.inside("one", "echo x > marker")
user.shows(LIST, "A marker")
user.equal(user.inspect("two").state, "stopped")

-- A new notice must not take the place of the one that the user is about to answer.
user.inside("one", "curl -s http://wanted.example/")
user.press(LIST, "wanted.example", "0")
user.inside("one", "curl -s http://unwanted.example/")
user.shows(LIST, "unwanted.example")
assert(vim.fn.getline("."):find(" wanted.example"), vim.fn.getline("."))
