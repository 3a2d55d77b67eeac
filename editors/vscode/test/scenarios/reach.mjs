// The ways into and out of a sandbox.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { eventually } from "../world.mjs";
import { created } from "./steps.mjs";

export const reach = {
  async "a terminal takes input and a flood of output, and an agent's interface outlives its terminal"({ ui, app }) {
    await created({ ui, app }, "term");
    await ui.rowAction(/^term/, "Open a Terminal", () => ui.page.locator(".terminal-wrapper.active").first().isVisible());
    await ui.terminal(/[$#] /);
    await ui.typeInTerminal("head -c 3000000 /dev/zero; echo $HOME é$((6*7)) $(stty size)");
    await ui.terminal(/\/home\/agent é42 \d+ \d{3}/);
    await ui.screenshot("terminal");
    await ui.typeInTerminal("exit 3");
    await ui.terminal("It ended with exit code 3");
    await ui.page.keyboard.press("Enter");
    await ui.page.locator(".terminal-wrapper").waitFor({ state: "detached" });

    const openAgent = async () => {
      await ui.command("berth: Open an Agent's Own Interface…");
      await ui.pick("Which sandbox", "term");
      await ui.pick("Which agent?", "sh");
      await ui.terminal(/[$#] /);
    };
    await openAgent();
    await ui.typeInTerminal("memory=kept$((1+1)); echo set$((1+2))");
    await ui.terminal("set3");
    await ui.command("Terminal: Kill the Active Terminal Instance");
    await ui.page.locator(".terminal-wrapper").waitFor({ state: "detached" });
    await openAgent();
    await ui.typeInTerminal("echo $memory");
    await ui.terminal("kept2");
    await ui.typeInTerminal("exit");
    await ui.page.locator(".terminal-wrapper").waitFor({ state: "detached" });
  },

  async "a blocked host is allowed, and a port opens in the browser"({ ui, app }) {
    await created({ ui, app }, "net");
    const server = createServer((_, response) => response.end("from the host")).listen(0, "127.0.0.1").unref();
    await once(server, "listening");
    const address = `127.0.0.1:${server.address().port}`;
    const get = () => app.inside("net", `curl -s --noproxy '' -x "$http_proxy" http://${address}/`);
    assert.notEqual(await get(), "from the host");
    await ui.row(address).waitFor();
    await ui.notice(`net was blocked from ${address}`, "Allow");
    await ui.noRow("Blocked hosts");
    assert.equal(await get(), "from the host");
    server.close();

    await app.inside("net", "printf 'HTTP/1.0 200 OK\\r\\nContent-Type: text/plain\\r\\n\\r\\nfrom inside' >~/page");
    await app.berth("exec", "net", "--detach", "--", "socat", "TCP-LISTEN:3000,bind=127.0.0.1,fork", "SYSTEM:sed -n /^.$/q; cat /home/agent/page");
    await ui.row("Port 3000").waitFor();
    await ui.notice("net is listening on port 3000", "Open in Browser");
    await ui.row(/Port 3000http:\/\/127\.0\.0\.1:\d+/).waitFor();
    const tab = await eventually("a tab opens", () => ui.page.context().pages()[1]);
    await ui.sees(tab.locator("body"), "from inside");
    await tab.close();
    await ui.rowAction("Port 3000", "Stop Publishing", () => ui.row("Port 3000click to open").isVisible());
    await app.berth("port", "publish", "net", "3000");
    await ui.row(/Port 3000http:/).waitFor();
    await ui.command("berth: Stop Publishing a Port");
    await ui.pick("Which sandbox", "net");
    await ui.pick("Which port?", "Port 3000");
    await ui.row("Port 3000click to open").waitFor();

    await ui.command("berth: Open as Remote…");
    await ui.pick("Which sandbox", "net");
    await ui.notice("needs Remote - SSH", "Copy SSH Command");
    await eventually("the command is copied", async () => /^ssh -F '.*' 'net\.app\.berth'$/.test(await ui.page.evaluate("navigator.clipboard.readText()")));
  },
};
