"""Training loops with one mistake each, and correct loops that look like them.

`body`, `head`, `opt`, `x`, `y` and `train` come from `marked.MODEL`. Each faulty loop has the kind
of its fault, whether that is a finding or a hazard, and the lines that its first fix adds.
"""

from typing import NamedTuple


class Loop(NamedTuple):
    kind: str
    code: str
    fix: list[str] | None = None
    is_hazard: bool = False


FIT = "F.mse_loss(head(body(x)), y)"

CUTS = {
    "term detached": Loop(
        "cut",
        f"""
        def loss_of():
            spread = body(x).var().detach()  # culprit
            return {FIT} + 0.1 * spread
        train(loss_of)
        """,
        ["spread = body(x).var()"],
    ),
    "terms summed as numbers": Loop(
        "cut",
        f"""
        def loss_of():
            decay = 0
            for p in body.parameters():
                decay += p.square().sum().item()  # culprit
            return ({FIT} + 0.01 * decay) / 2
        train(loss_of)
        """,
        ["decay += p.square().sum()"],
    ),
    "term in a helper's dictionary": Loop(
        "cut",
        f"""
        def terms_of():
            terms = dict(fit={FIT})
            terms["size"] = body(x).abs().mean().item()  # culprit
            return terms
        def loss_of():
            terms = terms_of()
            return sum(0.5 * term for term in terms.values())
        train(loss_of)
        """,
        ['terms["size"] = body(x).abs().mean()'],
    ),
    "scored sample into a critic that only guides": Loop(
        "cut",
        """
        critic = nn.Linear(6, 1)
        opt, own = (torch.optim.SGD(part.parameters(), lr=0.01) for part in (body, critic))
        own.zero_grad(); critic(torch.rand(8, 6)).square().mean().backward(); own.step()
        def loss_of():
            policy = torch.distributions.Normal(body(x), 1.0)
            action = policy.sample()  # culprit
            return (0.2 * policy.log_prob(action).sum(1, keepdim=True) - critic(action)).mean()
        train(loss_of)
        """,
        ["action = policy.rsample()"],
    ),
    "scored sample into a critic that trains on it": Loop(
        "cut",
        """
        critic = nn.Linear(6, 1)
        opt = torch.optim.SGD([*body.parameters(), *critic.parameters()], lr=0.01)
        def loss_of():
            policy = torch.distributions.Normal(body(x), 1.0)
            action = policy.sample()  # culprit
            value = critic(action)
            score = policy.log_prob(action).sum(1, keepdim=True)
            return F.mse_loss(value, y) - (score * value.detach()).mean()
        train(loss_of)
        """,
        is_hazard=True,
    ),
    "term from a log that a comprehension makes": Loop(
        "cut",
        f"""
        def loss_of():
            terms = dict(size=body(x).abs().mean())
            log = {{name: term.item() for name, term in terms.items()}}  # culprit
            return {FIT} + 0.1 * log["size"]
        train(loss_of)
        """,
    ),
    "term through float": Loop(
        "cut",
        f"""
        def loss_of():
            size = float(body(x).abs().mean())  # culprit
            return size + {FIT}
        train(loss_of)
        """,
        ["size = body(x).abs().mean()"],
    ),
    "term wrapped in a new leaf": Loop(
        "cut",
        f"""
        def loss_of():
            size = torch.tensor(body(x).abs().mean(), requires_grad=True)  # culprit
            return {FIT} + size
        train(loss_of)
        """,
        ["size = body(x).abs().mean()"],
    ),
    "term through NumPy": Loop(
        "cut",
        f"""
        def loss_of():
            h = body(x).detach().numpy()  # culprit
            return {FIT} + torch.tensor(np.abs(h).mean())
        train(loss_of)
        """,
    ),
    "error rate as a term": Loop(
        "cut",
        """
        labels = torch.arange(8) % 6
        def loss_of():
            scores = body(x)
            guess = scores.argmax(1)  # culprit
            return F.cross_entropy(scores, labels) + (guess != labels).float().mean()
        train(loss_of)
        """,
    ),
    "one derivative of an equation": Loop(
        "cut",
        """
        def loss_of():
            points = torch.rand(8, 4, requires_grad=True)
            u = head(body(points).tanh())
            (du,) = torch.autograd.grad(u.sum(), points, create_graph=True)
            (ddu,) = torch.autograd.grad(du[:, 0].sum(), points, retain_graph=True)  # culprit
            return (du[:, 1] - 0.1 * ddu[:, 0]).square().mean()
        train(loss_of)
        """,
        ["(ddu,) = torch.autograd.grad(du[:, 0].sum(), points, create_graph=True)"],
    ),
    "sample in an autoencoder": Loop(
        "cut",
        """
        def loss_of():
            mean = body(x)
            z = torch.distributions.Normal(mean, 0.1).sample()  # culprit
            return F.mse_loss(head(z), y) + mean.square().mean()
        train(loss_of)
        """,
        ["z = torch.distributions.Normal(mean, 0.1).rsample()"],
    ),
    "behind a weight penalty": Loop(
        "cut",
        """
        def loss_of():
            h = body(x).detach()  # culprit
            decay = sum(p.square().sum() for p in opt.param_groups[0]["params"])
            return F.mse_loss(head(h), y) + 1e-3 * decay
        train(loss_of)
        """,
        ["h = body(x)"],
    ),
    "behind an old gradient": Loop(
        "cut",
        """
        for p in body.parameters():
            p.grad = None if p.grad is not None else torch.zeros_like(p)
        # %%
        for _ in range(3):
            opt.zero_grad(set_to_none=False)
            F.mse_loss(head(body(x).detach()), y).backward()  # culprit
            opt.step()
        """,
        ["F.mse_loss(head(body(x)), y).backward()"],
    ),
    "term from a late step on": Loop(
        "cut",
        f"""
        for step in range(40):
            loss = {FIT}
            if step >= 30:
                loss = loss + body(x).var().item()  # culprit
            opt.zero_grad()
            loss.backward()
            opt.step()
        """,
        ["loss = loss + body(x).var()"],
    ),
    "cut that begins late": Loop(
        "cut",
        """
        for step in range(20):
            h = body(x)
            if step >= 10:
                h = h.detach()  # culprit
            opt.zero_grad()
            F.mse_loss(head(h), y).backward()
            opt.step()
        """,
        is_hazard=True,
    ),
    "rounded codes": Loop(
        "cut",
        """
        def loss_of():
            codes = torch.round(body(x) * 4)  # culprit
            return F.mse_loss(head(codes), y)
        train(loss_of)
        """,
        ["soft = body(x) * 4", "codes = soft + (torch.round(soft) - soft).detach()"],
    ),
    "term behind sign": Loop(
        "cut",
        """
        def loss_of():
            out = head(body(x))
            agreement = (out.sign() * y).mean()  # culprit
            return F.mse_loss(out, y) - agreement
        train(loss_of)
        """,
        ["agreement = ((out + (out.sign() - out).detach()) * y).mean()"],
    ),
}

OPTIMIZERS = {
    "plain weights grown by a helper": Loop(
        "optimizer",
        """
        cloud = dict(points=torch.rand(4, 2, requires_grad=True))
        opt = torch.optim.SGD(cloud.values(), lr=0.05)
        def grow():
            cloud["points"] = torch.rand(6, 2).requires_grad_()  # culprit
        for step in range(8):
            opt.zero_grad(); cloud["points"].square().sum().backward(); opt.step()
            if step == 2:
                grow()
        """,
    ),
    "rolled back to a copy in the loop": Loop(
        "optimizer",
        """
        import copy
        net = nn.Linear(4, 1)
        opt, best = torch.optim.SGD(net.parameters(), lr=0.05), copy.deepcopy(net)
        for epoch in range(8):
            net.zero_grad(); F.mse_loss(net(x), y).backward(); opt.step()
            if epoch == 2:
                net = copy.deepcopy(best)  # culprit
        """,
    ),
    "layer replaced": Loop(
        "optimizer",
        f"""
        head = nn.Linear(6, 1)  # culprit
        # %%
        train(lambda: {FIT})
        """,
    ),
    "model built again in the cell": Loop(
        "optimizer",
        f"""
        def build():
            return nn.Linear(4, 6), nn.Linear(6, 1)
        body, head = build()  # culprit
        train(lambda: {FIT})
        """,
    ),
    "thawed after the optimizer was built": Loop(
        "optimizer",
        f"""
        body.requires_grad_(False)
        both = nn.Sequential(body, head)
        opt = torch.optim.Adam(p for p in both.parameters() if p.requires_grad)  # culprit
        body.requires_grad_(True)
        train(lambda: {FIT})
        """,
        is_hazard=True,
    ),
    "layers in a dict, in a function": Loop(
        "optimizer",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.parts, self.out = {"a": nn.Linear(4, 6)}, nn.Linear(6, 1)
        def main():
            net = Net()
            adam = torch.optim.Adam(net.parameters())  # culprit
            for _ in range(3):
                adam.zero_grad()
                F.mse_loss(net.out(net.parts["a"](x)), y).backward()
                adam.step()
        main()
        """,
        is_hazard=True,
    ),
    "no step": Loop(
        "optimizer",
        f"""
        opt = torch.optim.Adam(body.parameters())  # culprit
        # %%
        for _ in range(3):
            opt.zero_grad()
            {FIT}.backward()
            opt.step
        """,
        is_hazard=True,
    ),
    "no backward": Loop(
        "optimizer",
        f"""
        for _ in range(3):
            opt.zero_grad()
            loss = {FIT}
            opt.step()  # culprit
        """,
    ),
    "schedule has run out": Loop(
        "optimizer",
        f"""
        opt.param_groups[0]["lr"] = 0.0
        for _ in range(3):
            opt.zero_grad()
            {FIT}.backward()
            opt.step()  # culprit
        """,
    ),
    "updates lost to rounding": Loop(
        "optimizer",
        """
        body.bfloat16()
        opt = torch.optim.SGD(body.parameters(), lr=1e-7)
        for _ in range(3):
            opt.zero_grad()
            body(x.bfloat16()).square().mean().backward()
            opt.step()  # culprit
        """,
    ),
    "plain tensor forgotten": Loop(
        "optimizer",
        """
        slope, offset = torch.ones(4, 1, requires_grad=True), torch.ones(1, requires_grad=True)
        opt = torch.optim.SGD([slope], lr=0.1)  # culprit
        train(lambda: F.mse_loss(x @ slope + offset, y))
        """,
        is_hazard=True,
    ),
    "plain tensor in a module": Loop(
        "optimizer",
        """
        head.gain = torch.ones(1, requires_grad=True)
        opt = torch.optim.Adam([*body.parameters(), *head.parameters()])  # culprit
        train(lambda: F.mse_loss(head(body(x)) * head.gain, y))
        """,
        is_hazard=True,
    ),
    "model copied after the optimizer was built": Loop(
        "optimizer",
        """
        import copy
        net = nn.Sequential(body, head)
        opt = torch.optim.Adam(net.parameters())
        net = copy.deepcopy(net).float()  # culprit
        train(lambda: F.mse_loss(net(x), y))
        """,
    ),
    "model built in each step": Loop(
        "optimizer",
        """
        for _ in range(4):
            net = nn.Sequential(nn.Linear(4, 1))  # culprit
            opt = torch.optim.Adam(net.parameters())
            train(lambda: F.mse_loss(net(x), y), steps=1)
        """,
        is_hazard=True,
    ),
    "parameter made in each step": Loop(
        "optimizer",
        """
        def loss_of():
            body.gain = nn.Parameter(torch.ones(6))  # culprit
            return F.mse_loss(head(body(x) * body.gain), y)
        train(loss_of)
        """,
    ),
}

CLEARING = {
    "plain weights cleared for each task": Loop(
        "zero",
        """
        w = torch.randn(4, 1, requires_grad=True)
        opt = torch.optim.SGD([w], lr=0.01)
        for _ in range(4):
            for task in range(3):
                opt.zero_grad()  # culprit
                (slope,) = torch.autograd.grad(F.mse_loss(x @ w, y), w, create_graph=True)
                F.mse_loss(x @ (w - 0.1 * slope), y + task).backward()
            opt.step()
        """,
    ),
    "accumulated and never cleared": Loop(
        "zero",
        f"""
        for i in range(8):
            {FIT}.backward()
            if i % 2:
                opt.step()  # culprit
        """,
        ["opt.zero_grad()"],
    ),
    "cleared once an epoch": Loop(
        "zero",
        f"""
        for epoch in range(2):
            head.zero_grad(); body.zero_grad()
            for _ in range(3):
                {FIT}.backward()
                opt.step()  # culprit
        """,
        ["opt.zero_grad()"],
    ),
    "the other optimizer cleared": Loop(
        "zero",
        f"""
        first, second = (torch.optim.Adam(part.parameters()) for part in (body, head))
        for _ in range(3):
            first.zero_grad()
            {FIT}.backward()
            first.step()
            second.step()  # culprit
        """,
        ["second.zero_grad()"],
    ),
    "cleared within an accumulation": Loop(
        "zero",
        f"""
        for i in range(9):
            opt.zero_grad()  # culprit
            ({FIT} / 3).backward()
            if i % 3 == 2:
                opt.step()
        """,
        ["opt.zero_grad()"],
    ),
    "named and not called": Loop(
        "zero",
        f"""
        for i in range(3):
            opt.zero_grad
            {FIT}.backward()
            opt.step()  # culprit
        """,
        ["opt.zero_grad()"],
    ),
    "closure": Loop(
        "zero",
        f"""
        opt = torch.optim.LBFGS(head.parameters(), max_iter=2, lr=0.1)
        body.requires_grad_(False)
        def closure():
            loss = {FIT}
            loss.backward()
            return loss
        for _ in range(3):
            opt.step(closure)  # culprit
        """,
        ["opt.zero_grad()"],
    ),
    "loss scaler": Loop(
        "zero",
        f"""
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
        for _ in range(3):
            scaler.scale({FIT}).backward()
            scaler.step(opt)  # culprit
            scaler.update()
        """,
        ["opt.zero_grad()"],
    ),
    "by hand, through data": Loop(
        "zero",
        """
        slope, offset = torch.ones(4, 1, requires_grad=True), torch.ones(1, requires_grad=True)
        for _ in range(3):
            F.mse_loss(x @ slope + offset, y).backward()
            slope.data = slope.data - 0.1 * slope.grad  # culprit
            offset.data -= 0.1 * offset.grad.data  # culprit
        """,
        ["slope.grad = None", "offset.grad = None"],
    ),
    "zeroed before the step": Loop(
        "zero",
        f"""
        for _ in range(3):
            loss = {FIT}
            loss.backward()
            opt.zero_grad(set_to_none=False)  # culprit
            opt.step()
        """,
        [],
    ),
    "zeroed before the update by hand": Loop(
        "zero",
        """
        slope = torch.ones(4, 1, requires_grad=True)
        for _ in range(3):
            F.mse_loss(x @ slope, y).backward()
            with torch.no_grad():
                slope.grad.zero_()  # culprit
                slope -= 0.1 * slope.grad
        """,
        [],
    ),
}

_STEP = f"loss = {FIT}; opt.zero_grad(); loss.backward(); opt.step()"
LEAKS = {
    "a meter that also takes numbers": Loop(
        "leak",
        f"""
        class Meter:
            total = 0
            def update(self, value, n):
                self.total += value * n  # culprit
        meter = Meter()
        for _ in range(25):
            loss = {FIT}
            opt.zero_grad(); loss.backward(); opt.step()
            meter.update(loss, 8)
        """,
        ["meter.update(loss.detach(), 8)"],
    ),
    "sum in a function": Loop(
        "leak",
        f"""
        def epoch():
            total = 0
            for _ in range(6):
                {_STEP}
                total = total + loss * len(x)  # culprit
            return float(total)
        means = [epoch() for _ in range(2)]
        """,
        ["total = total + (loss * len(x)).detach()"],
        is_hazard=True,
    ),
    "moving average": Loop(
        "leak",
        f"""
        smooth = 0.0
        for _ in range(24):
            {_STEP}
            smooth = 0.9 * smooth + 0.1 * loss  # culprit
        """,
        ["smooth = (0.9 * smooth + 0.1 * loss).detach()"],
    ),
    "lists in a dict": Loop(
        "leak",
        f"""
        log = {{"step": [], "loss": []}}
        for step in range(24):
            {_STEP}
            log["step"].append(step)
            log["loss"].append(loss)  # culprit
        """,
        ['log["loss"].append(loss.detach())'],
    ),
    "records in an object": Loop(
        "leak",
        f"""
        class Diary:
            def __init__(self):
                self.rows = []
            def note(self, step, loss):
                self.rows.append({{"step": step, "loss": loss}})  # culprit
        diary = Diary()
        # %%
        for step in range(24):
            {_STEP}
            diary.note(step, loss)
        """,
        ['self.rows.append({"step": step, "loss": loss.detach()})'],
    ),
    "predictions joined": Loop(
        "leak",
        """
        seen = torch.empty(0, 1)
        for _ in range(24):
            out = head(body(x))
            seen = torch.cat([seen, out])  # culprit
            opt.zero_grad(); F.mse_loss(out, y).backward(); opt.step()
        """,
        ["seen = torch.cat([seen, out]).detach()"],
    ),
    "replay buffer of named tuples": Loop(
        "leak",
        f"""
        from collections import deque, namedtuple
        Memory, replay = namedtuple("Memory", "state value"), deque(maxlen=10_000)
        for _ in range(24):
            replay.append(Memory(x, head(body(x))))  # culprit
            {_STEP}
        """,
    ),
    "evaluation with graphs": Loop(
        "leak",
        f"""
        train(lambda: {FIT})
        outputs = []
        for row in x:
            outputs.append(head(body(row)))  # culprit
        """,
        is_hazard=True,
    ),
}

LOSSES = {
    "targets as a column": Loop(
        "broadcast",
        """
        train(lambda: nn.L1Loss()(head(body(x)).squeeze(), y))  # culprit
        """,
    ),
    "weights of samples": Loop(
        "broadcast",
        """
        weight = torch.rand(8)
        def loss_of():
            errors = (head(body(x)) - y).square()
            return (errors * weight).mean()  # culprit
        train(loss_of)
        """,
        is_hazard=True,
    ),
    "noise added to the labels": Loop(
        "broadcast",
        f"""
        y = x[:, :1] + 0.1 * torch.randn(8)  # culprit
        train(lambda: ({FIT.replace("F.mse_loss", "torch.sub")}).abs().mean())
        """,
        is_hazard=True,
    ),
    "one output through a softmax layer": Loop(
        "loss",
        """
        net = nn.Sequential(body, head, nn.Softmax(1))
        train(lambda: F.mse_loss(net(x), y))  # culprit
        """,
    ),
    "sigmoid before a loss with logits": Loop(
        "loss",
        """
        def loss_of():
            chance = torch.sigmoid(head(body(x)))  # culprit
            return nn.BCEWithLogitsLoss()(chance.view(-1), (y > 0).float().view(-1))
        train(loss_of)
        """,
    ),
    "probabilities as a distribution's logits": Loop(
        "loss",
        """
        def loss_of():
            chances = body(x).softmax(1)  # culprit
            return torch.distributions.Categorical(logits=chances).entropy().mean()
        train(loss_of)
        """,
    ),
    "probabilities into kl_div": Loop(
        "loss",
        """
        goal = torch.rand(8, 6).softmax(1)
        def loss_of():
            guess = body(x).softmax(1)  # culprit
            return F.kl_div(guess, goal, reduction="batchmean")
        train(loss_of)
        """,
    ),
}

FAULTY = CUTS | OPTIMIZERS | CLEARING | LEAKS | LOSSES
