// The labeling view, for a notebook (the default export, which anywidget calls) and for a page by itself (`mount`).
// Names of files and classes reach the page only as text nodes and attribute values, never as HTML.

const CLASS_KEYS = "1234567890qwertyiopadfghjklxcvbm"; // without n, s, u and z, which are commands
const PATIENCE = 4000; // milliseconds that a label may stay unsaved before the view takes no more
const REACTION = 700; // milliseconds
const QUEUES = {
  next: ["Next", "Every image has a label, or was skipped."],
  doubted: ["Look wrong", "No label looks wrong."],
  random: ["Spot check", "Every image has a label, or was skipped."],
  labeled: ["Labeled", "There are no more labeled images to show."],
  skipped: ["Skipped", "There are no more skipped images to show."],
};
const REASONS = {
  typical: "Typical of a group of images that has no label yet.",
  unsure: "The model is unsure of this image and of others like it.",
  random: "Drawn at random, to measure the accuracy.",
  doubted: "A model trained without this label disagrees with it.",
};

const count = (number) => number.toLocaleString("en");

function make(tag, className = "", properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), { className }, properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function button(className, onclick, ...children) {
  return make("button", className, { type: "button", onclick }, ...children);
}

const key = (name) => make("kbd", "", {}, name);
const named = (name) => make("bdi", "", {}, name);

class View {
  /** `ask` sends a request to the session, and gives a promise of its reply. */
  constructor(parent, ask) {
    this.transport = ask;
    this.queue = "next";
    this.items = [];
    this.position = 0;
    this.classes = []; // in the order of their keys, which stays as it is while the view is open
    this.counts = new Map();
    this.history = [];
    this.passed = []; // images that this queue has shown already
    this.unsaved = 0;
    this.renames = 0;
    this.chain = Promise.resolve();
    this.build();
    parent.append(this.root);
    this.open("next");
  }

  async ask(request) {
    const reply = await this.transport(request);
    if (reply.progress) this.setProgress(reply.progress);
    if (reply.error) throw new Error(reply.error);
    return reply;
  }

  /** Changes and batches go to the session one at a time, in the order of the keys. */
  inTurn(work) {
    this.chain = this.chain
      .then(work)
      .catch((error) => this.say(error.message))
      .then(() => this.draw());
  }

  say(text) {
    this.message.textContent = text;
  }

  get item() {
    return this.loading ? undefined : this.items[this.position];
  }

  /** While a rename is under way, a key would still give the old name. */
  get paused() {
    return this.stalled || this.startled || this.renames > 0;
  }

  setProgress(progress) {
    this.progress = progress;
    this.counts = new Map(progress.classes);
    this.classes = [...new Set([...this.classes, ...this.counts.keys()])];
  }

  // ----- Actions

  open(queue) {
    if (this.loading) return;
    if (queue !== this.queue || !this.items.length) this.passed = [];
    this.queue = queue;
    this.loading = true;
    this.draw();
    this.inTurn(async () => {
      try {
        if (!this.loading) return; // a label was not saved, and the view has gone back to it
        this.items = [];
        this.position = 0;
        this.items = (await this.ask({ action: "batch", queue, passed: this.passed })).items;
        this.passed.push(...this.items.map((item) => item.id));
      } finally {
        this.loading = false;
      }
      this.fetchPictures().then(() => this.fetchReview());
    });
  }

  /** One at a time, so that a label never waits behind many of them. */
  async fetchPictures() {
    const items = this.items;
    const wanted = () => [this.item, ...items].find((item) => item && !("picture" in item));
    for (let item; items === this.items && (item = wanted()); ) {
      item.picture = null;
      try {
        item.picture = (await this.ask({ action: "picture", id: item.id })).picture;
      } catch (error) {
        item.failure = error.message;
      }
      this.drawImages();
    }
  }

  async fetchReview() {
    this.outdated = true;
    if (this.reviewing) return;
    this.reviewing = true;
    while (this.outdated) {
      this.outdated = false;
      try {
        this.review = await this.ask({ action: "review" });
      } catch (error) {
        if (!this.message.textContent) this.say(error.message);
      }
      this.drawStatus();
    }
    this.reviewing = false;
  }

  /** The view moves on at once, and comes back if the label could not be saved. An empty label skips the image. */
  answer(label) {
    const { item, items, queue } = this;
    if (!item || this.paused || (label && !item.picture)) return;
    const place = { items, queue, position: this.position };
    if (!label && item.label) return this.move(1); // skipping never takes a label away
    const before = { label: item.label, done: item.done };
    Object.assign(item, { label, done: true });
    this.say("");
    this.save(async () => {
      try {
        const reply = await this.ask({ action: "label", id: item.id, label, was: item.saved, why: item.why });
        item.saved = item.label = reply.label;
        this.history.push({ change: reply.change, item, before, place });
      } catch (error) {
        Object.assign(item, before);
        this.goBack(place);
        this.startled = true; // a key that is already on its way was meant for another image
        setTimeout(() => {
          this.startled = false;
          this.drawStatus();
        }, REACTION);
        await this.ask({ action: "current", id: item.id }).then(
          (reply) => (item.saved = item.label = reply.label),
          () => {},
        );
        throw new Error(`Not saved. ${error.message}`);
      }
    });
    const later = items.findIndex((other, position) => position > this.position && !other.done);
    const next = later >= 0 ? later : items.findIndex((other) => !other.done && !other.label);
    if (next < 0) return this.open(queue);
    this.position = next;
    this.draw();
  }

  save(work) {
    this.unsaved += 1;
    const timer = setTimeout(() => {
      this.stalled = true;
      this.drawStatus();
    }, PATIENCE);
    this.inTurn(() =>
      work().finally(() => {
        clearTimeout(timer);
        this.unsaved -= 1;
        this.stalled &&= this.unsaved > 0;
      }),
    );
  }

  goBack(place) {
    Object.assign(this, place, { loading: false });
    this.fetchPictures();
  }

  undo() {
    this.save(async () => {
      const last = this.history.pop();
      if (!last) throw new Error("There is nothing to undo. Earlier labels can be changed under Labeled.");
      await this.ask({ action: "undo", change: last.change });
      this.say("");
      if (last.renamed) return this.renamed(...last.renamed);
      Object.assign(last.item, last.before, { saved: last.before.label });
      this.goBack(last.place);
    });
    this.drawStatus();
  }

  rename(old, label) {
    this.renames += 1;
    this.save(async () => {
      const reply = await this.ask({ action: "rename", old, label }).finally(() => (this.renames -= 1));
      this.history.push({ change: reply.change, renamed: [reply.label, old] });
      this.renamed(old, reply.label);
    });
    this.drawStatus();
  }

  /** The new name takes over the key of the old one. The batch has the old name in it, and is fetched again. */
  renamed(old, label) {
    if (!this.counts.has(old)) this.classes = [...new Set(this.classes.map((name) => (name === old ? label : name)))];
    this.items = [];
    this.open(this.queue);
  }

  move(step) {
    if (!this.item) return;
    if (this.position + step >= this.items.length) return this.open(this.queue);
    this.position = Math.max(0, this.position + step);
    this.draw();
  }

  accept() {
    if (this.item?.guesses.length) this.answer(this.item.guesses[0]);
  }

  async zoom() {
    const item = this.item;
    if (this.lens.open) return this.lens.close();
    if (!item?.picture) return;
    this.large.src = item.picture;
    this.lens.classList.remove("rm-full");
    this.lens.showModal();
    this.zoomed = item;
    try {
      const { picture } = await this.ask({ action: "picture", id: item.id, large: true });
      if (this.zoomed === item) this.large.src = picture;
    } catch (error) {
      this.say(error.message);
    }
  }

  /** Make the text field rename this class. Without one, it labels the image. */
  setRenaming(name) {
    this.renaming = name;
    this.field.value = name ?? "";
    this.field.placeholder = name === undefined ? "New class, or search (N)" : "New name";
    this.submit.textContent = name === undefined ? "Label" : "Rename";
  }

  onKey(event) {
    event.stopPropagation(); // or a notebook would take the key as its own command
    const name = event.key.toLowerCase();
    if (event.target === this.field) {
      if (name === "escape") this.leaveField();
      return;
    }
    const held = event.ctrlKey || event.metaKey;
    if (event.altKey || (held && name !== "z")) return;
    if (name === "enter" && (event.shiftKey || event.target.tagName === "BUTTON")) return;
    const digit = /^Digit(\d)$/.exec(event.code)?.[1]; // some keyboards have their digits on Shift
    const label = this.classes[CLASS_KEYS.indexOf(digit ?? (name.length === 1 ? name : "-"))];
    const commands = {
      enter: () => this.accept(),
      s: () => this.answer(""),
      u: () => this.undo(),
      z: () => (held ? this.undo() : this.zoom()),
      n: () => this.field.focus(),
      arrowleft: () => this.move(-1),
      arrowright: () => this.move(1),
    };
    const command = commands[name] ?? (label !== undefined && (() => this.answer(label)));
    if (!command) return;
    event.preventDefault();
    if (event.repeat) return; // a key that is held down must not label a whole batch
    if (this.lens.open && (name !== "z" || held)) this.lens.close();
    command();
  }

  leaveField() {
    this.setRenaming(undefined);
    this.root.focus({ preventScroll: true });
  }

  onSubmit(event) {
    event.preventDefault();
    const text = this.field.value.trim();
    if (!text) return;
    if (this.renaming !== undefined) this.rename(this.renaming, text);
    else if (this.item?.picture && !this.paused) this.answer(text);
    else return;
    this.leaveField();
  }

  // ----- Drawing

  build() {
    const part = (name, tag = "div") => (this[name] = make(tag, `rm-${name}`));
    this.field = make("input", "", { type: "text", autocomplete: "off", ariaLabel: "Name of a class" });
    this.field.setAttribute("list", (part("names", "datalist").id = `rm-${Math.random().toString(36).slice(2)}`));
    this.submit = make("button", "", { type: "submit" });
    this.setRenaming(undefined);
    this.large = make("img", "", { alt: "", onclick: () => this.lens.classList.toggle("rm-full") });
    part("lens", "dialog").append(
      this.large,
      button("", () => this.lens.close(), key("Z"), "Close"),
    );
    part("message").role = "alert";
    const form = make("form", "", { onsubmit: (event) => this.onSubmit(event) }, this.field, this.submit, this.names);
    const tools = [
      button("", () => this.answer(""), key("S"), "Skip"),
      button("", () => this.undo(), key("U"), "Undo"),
      button("", () => this.zoom(), key("Z"), "Zoom"),
    ];
    this.root = make(
      "div",
      "rm-view",
      { tabIndex: 0, onkeydown: (event) => this.onKey(event) },
      make("header", "", {}, part("summary"), part("estimate")),
      part("tabs", "nav"),
      this.message,
      make(
        "div",
        "rm-work",
        {},
        make("figure", "", {}, part("stage"), part("caption", "figcaption")),
        make("div", "rm-side", {}, part("suggestion"), part("list"), form, make("div", "rm-tools", {}, ...tools)),
      ),
      part("strip"),
      make("footer", "", {}, part("saving"), part("notes")),
      this.lens,
    );
    this.root.dataset.lmSuppressShortcuts = "true";
    // A click leaves the keys with the view, so that Enter goes on accepting suggestions.
    this.root.addEventListener("click", (event) => {
      const typing = document.activeElement === this.field;
      if (!typing && !this.lens.open && event.target !== this.field) this.root.focus({ preventScroll: true });
    });
  }

  /** Replace the children of a part, unless it shows `state` already: that would swallow a click in progress. */
  fill(part, state, children) {
    const shown = JSON.stringify(state);
    if (part.shown === shown) return;
    const focused = part.contains(document.activeElement);
    part.shown = shown;
    part.replaceChildren(...children().filter(Boolean));
    if (focused) this.root.focus({ preventScroll: true });
  }

  draw() {
    this.drawStatus();
    this.drawImages();
    this.drawClasses();
  }

  drawStatus() {
    const { progress, review } = this;
    this.root.ariaBusy = Boolean(this.loading || this.unsaved || this.startled);
    this.fill(this.tabs, [this.queue, review?.doubted, progress?.skipped], () =>
      Object.entries(QUEUES).map(([queue, [title]]) => {
        const size = { doubted: review?.doubted, skipped: progress?.skipped }[queue];
        const choose = () => {
          if (this.loading) return;
          this.items = [];
          this.say("");
          this.open(queue);
        };
        const tab = button("", choose, title, size > 0 && make("small", "", {}, count(size)));
        return Object.assign(tab, { ariaPressed: queue === this.queue });
      }),
    );
    if (!progress) return;
    this.fill(this.summary, [progress.labeled, this.counts.size], () => [
      make("b", "", {}, `${count(progress.labeled)} of ${count(progress.images)} labeled`),
      make("small", "", {}, named(progress.folder), ` · ${count(this.counts.size)} ${this.counts.size === 1 ? "class" : "classes"}`),
    ]);
    const [headline, detail] = review?.estimate ?? ["", ""];
    this.fill(this.estimate, [headline, detail], () => [make("b", "", {}, headline), make("small", "", {}, detail)]);
    this.fill(this.saving, [this.unsaved > 0], () =>
      this.unsaved ? ["Saving…"] : ["Every label is saved. To train: ", make("code", "", {}, progress.command)],
    );
    this.fill(this.notes, progress.notes, () => progress.notes.map((note) => make("p", "", {}, note)));
    const waiting = "Your last labels are not saved yet. Is the kernel or the server busy, or stopped?";
    if (this.stalled) this.say(waiting);
    else if (this.message.textContent === waiting) this.say("");
  }

  drawImages() {
    const item = this.item;
    const idle = this.loading ? "Choosing images…" : this.progress ? QUEUES[this.queue][1] : "";
    this.fill(this.stage, [item?.id, Boolean(item?.picture), item?.failure, idle], () => [
      item?.picture
        ? make("img", "", { src: item.picture, alt: item.path, onclick: () => this.zoom() })
        : make("p", "", {}, item ? (item.failure ?? "") : idle),
    ]);
    this.fill(this.caption, [item?.id, item?.why], () =>
      item ? [make("code", "", {}, named(item.path)), make("small", "", {}, REASONS[item.why])] : [],
    );
    const states = this.items.map((other) => [other.id, other.label, other.done, other.guesses[0], !other.picture]);
    this.fill(this.strip, [states, this.position], () =>
      this.items.map((other, position) => {
        const guess = other.guesses.length ? `${other.guesses[0]}?` : "\u00a0";
        const tile = button(
          other.done ? "rm-done" : "",
          () => this.move(position - this.position),
          other.picture ? make("img", "", { src: other.picture, alt: "" }) : make("i"),
          make("small", "", {}, named(other.label || (other.done ? "skipped" : guess))),
        );
        return Object.assign(tile, { title: other.path, tabIndex: -1, ariaCurrent: position === this.position });
      }),
    );
  }

  drawClasses() {
    const item = this.item;
    const [best, ...others] = item?.guesses ?? [];
    const keep = make("small", "", {}, "keep it");
    const prompt = this.classes.length ? "Press a class's key, or N to name a new one." : "Press N, and name the class of this image.";
    this.fill(this.suggestion, [item?.id, item?.label, item?.guesses, this.classes.length > 0], () => [
      item?.label && button("rm-keep", () => this.answer(item.label), "Labeled", make("b", "", {}, named(item.label)), keep),
      best && button("rm-best", () => this.accept(), key("Enter"), named(best), make("small", "", {}, "suggested")),
      ...(this.classes.length > 10 ? others : []).map((name) => button("", () => this.answer(name), named(name))),
      item && !best && !item.label && make("p", "", {}, prompt),
    ]);
    this.fill(this.list, [this.classes, [...this.counts]], () =>
      this.classes.map((name, position) => {
        const rename = () => {
          this.setRenaming(name);
          this.field.focus();
          this.field.select();
        };
        const size = make("small", "", {}, count(this.counts.get(name) ?? 0));
        const shortcut = CLASS_KEYS[position] && key(CLASS_KEYS[position].toUpperCase());
        return make(
          "div",
          "",
          {},
          Object.assign(button("rm-class", () => this.answer(name), shortcut, named(name), size), { title: name }),
          Object.assign(button("rm-rename", rename, "✎"), { title: "Rename", ariaLabel: `Rename ${name}` }),
        );
      }),
    );
    this.fill(this.names, this.classes, () => this.classes.map((value) => make("option", "", { value })));
  }
}

export function mount(parent, ask) {
  const view = new View(parent, ask);
  const warn = (event) => view.unsaved && event.preventDefault();
  window.addEventListener("beforeunload", warn);
  return { root: view.root, close: () => window.removeEventListener("beforeunload", warn) };
}

export default {
  render({ model, el }) {
    // Every view of a widget hears every reply, so each request has a name of its own.
    const waiting = new Map();
    const hear = ({ ticket, reply }) => {
      waiting.get(ticket)?.(reply);
      waiting.delete(ticket);
    };
    model.on("msg:custom", hear);
    const { close } = mount(el, (request) => {
      const ticket = Math.random().toString(36);
      return new Promise((resolve) => {
        waiting.set(ticket, resolve);
        model.send({ ticket, request });
      });
    });
    return () => {
      model.off("msg:custom", hear);
      close();
    };
  },
};
