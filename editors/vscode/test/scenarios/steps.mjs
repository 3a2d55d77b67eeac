// Steps that several scenarios take.

/** In an agent's script, this waits for `release`. */
export const gate = "until rm ~/go 2>/dev/null; do sleep 0.05; done";

export const release = (project, sandbox) => project.inside(sandbox, "touch ~/go");

/** Creates a sandbox from outside the editor, and waits until the view has listed its work. */
export async function created({ ui, app }, name, ...flags) {
  await app.berth("create", name, ...flags);
  await ui.sees(ui.sidebar, new RegExp(`${name}running.*\\s+No changes yet`));
}

export async function giveTask(ui, script, agent = "sh") {
  await ui.row("Give an agent a task").click();
  await ui.answer("Give an agent a task", script);
  await ui.pick("Which agent?", agent);
}
