// What is known of one sandbox, kept fresh without ever starting it.
import { messageOf } from "./connection";
import type { Project } from "./project";
import type { ChangesResult, NetEntry, Run, Sandbox as Info, WatchEvent } from "./protocol";
import { Throttle } from "./throttle";

export class Sandbox {
  /** As last listed. It stays when the sandbox stops, and is absent if that has not run since the window opened. */
  work: ChangesResult | undefined;
  /** Why the last listing failed. */
  workProblem: string | undefined;
  /** The destinations that were refused and are not allowed since, the latest first. */
  blocked: NetEntry[] = [];
  /** Grows whenever a path may have come or gone. */
  layout = 0;
  private watched = false;
  private readonly workListing = new Throttle(150, () => this.listWork());
  private readonly blockedListing = new Throttle(150, () => this.listBlocked());

  constructor(
    readonly project: Project,
    public info: Info,
  ) {}

  get id(): string {
    return this.info.id;
  }

  get name(): string {
    return this.info.name;
  }

  get running(): boolean {
    return this.info.state === "running";
  }

  /** A shared sandbox works in the user's own tree, so nothing has to come back. */
  get landable(): boolean {
    return this.info.checkout !== "shared";
  }

  /** Newest first. */
  get runs(): Run[] {
    return [...this.project.runs.values()].filter((run) => run.sandboxId === this.id).sort((a, b) => Date.parse(b.startedAt) - Date.parse(a.startedAt));
  }

  update(info: Info): void {
    const old = this.info;
    this.info = info;
    if (old.state !== info.state) this.workProblem = undefined;
    if (old.state !== info.state || old.head !== info.head) this.project.events.base.fire(this);
    if (!this.running) this.watched = false;
    else if (!this.watched) void this.watch();
    else this.refreshWork();
  }

  /** A new connection has none of the old one's subscriptions. */
  connectionLost(): void {
    this.watched = false;
  }

  edited(edits: Pick<WatchEvent, "changes" | "resync">): void {
    if (edits.resync || edits.changes.some(({ kind }) => kind !== "changed")) this.layout++;
    this.project.events.edits.fire({ sandbox: this, ...edits });
    this.refreshWork();
  }

  refreshWork(): void {
    this.workListing.request();
  }

  refreshBlocked(): void {
    this.blockedListing.request();
  }

  private async watch(): Promise<void> {
    this.watched = true;
    this.refreshBlocked();
    try {
      await this.project.request("watch/subscribe", { sandbox: this.id }, { passive: true });
    } catch (error) {
      this.watched = false;
      this.project.log(`watch ${this.name}: ${messageOf(error)}`);
    }
    // Whatever was read before the watch began may be stale.
    this.edited({ resync: true, changes: [] });
  }

  private async listWork(): Promise<void> {
    if (!this.running) return;
    try {
      this.work = await this.project.request("changes/list", { sandbox: this.id }, { passive: true });
      this.workProblem = undefined;
    } catch (error) {
      this.workProblem = messageOf(error);
    }
    this.project.events.changed.fire();
  }

  private async listBlocked(): Promise<void> {
    if (this.info.network !== "proxy") return;
    try {
      const { entries } = await this.project.request("net/log", { sandbox: this.id });
      const { allow } = await this.project.request("net/allow", { sandbox: this.id });
      this.blocked = entries.filter((entry) => entry.verdict === "refused" && !allow.includes(entry.rule ?? "")).reverse();
      this.project.events.changed.fire();
    } catch (error) {
      this.project.log(`read the network log of ${this.name}: ${messageOf(error)}`);
    }
  }
}
