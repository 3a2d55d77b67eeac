local user = require("user")

local function save()
  vim.cmd.write()
  user.told("written to fix")
  user.equal(vim.bo.modified, false)
end

local function open(path)
  vim.cmd.edit({ args = { "berth://fix/" .. path } })
  user.eventually(path .. " was read", function()
    return require("berth.files").of(vim.api.nvim_get_current_buf())
  end)
end

user.run("berth", "create", "fix", "--checkout", "mountless")
for i, bytes in ipairs({ "", "\\n", "a", "a\\r\\nb\\r\\n", "a\\r\\nb\\n", "\\0\\377\\n\\n", "\\357\\273\\277a\\r" }) do
  local sum = user.inside("fix", ("printf '%s' > %d; sha256sum %d"):format(bytes, i, i))
  open(tostring(i))
  save()
  user.equal(user.inside("fix", "sha256sum " .. i), sum)
end

user.inside(
  "fix",
  "seq 400000 > long; mkdir dir; printf -- '-- vim: tabstop=3\\n' > dir/a.lua; touch 'dir/$(touch ran) | %# \n`x`'"
)
open("long")
user.equal(vim.fn.line("$"), 400000)

open("")
user.press(0, "dir/", "<CR>")
user.press("berth://fix/dir/", "a.lua", "<CR>")
user.shows(0, "tabstop")
user.equal({ vim.bo.filetype, vim.bo.tabstop }, { "lua", 8 })
open("dir/")
user.press(0, "$(touch ran) | %# ^J`x`", "<CR>")
user.eventually("the odd file was read", function()
  return vim.bo.modifiable
end)
vim.fn.setline(1, "odd")
save()
user.equal({ user.inside("fix", "cat dir/?\\(*"), vim.fn.filereadable("ran") }, { "odd", 0 })
user.inside("fix", "touch dir/later")
user.shows("berth://fix/dir/", "odd")
user.shows(vim.fn.bufadd("berth://fix/dir/"), "later")

-- A save of the user's own is no conflict, even if they type on at once.
open("new/file")
vim.fn.setline(1, "one")
save()
vim.fn.setline(1, "two")
local watched = vim.fn.bufadd("berth://fix/3")
user.inside("fix", "touch dir/taken; echo later > 3")
user.shows(watched, "later")
user.equal(vim.b.berth_conflict, nil)
save()
vim.cmd("write berth://fix/dir/taken")
user.told(":w! overwrites it")
vim.cmd("write berth://fix//tmp/copy")
user.told("written")
user.equal(user.inside("fix", "cat new/file /tmp/copy"), "two\ntwo")

vim.cmd.edit("berth://nobody/file")
user.told('there is no sandbox "nobody"')
vim.cmd.write()
user.told("cannot be written")
