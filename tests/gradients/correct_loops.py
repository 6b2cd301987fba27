"""Correct training loops that look like faulty ones. `marked.MODEL` has run before each."""

from loops import FIT

_GAN = """
forger, judge = nn.Linear(3, 4), nn.Sequential(body, nn.ReLU(), head)
opt_f, opt_j = torch.optim.Adam(forger.parameters()), torch.optim.Adam(judge.parameters())
for step in range(8):
    fake = forger(torch.randn(8, 3))
    opt_j.zero_grad(set_to_none={to_none})
    F.softplus(-judge(x)).mean().backward()
    F.softplus(judge(fake.detach())).mean().backward()
    opt_j.step()
    for p in judge.parameters():
        p.data.clamp_(-1, 1)
    if step % {every} == 0:
        opt_f.zero_grad(set_to_none={to_none})
        F.softplus(-judge(fake)).mean().backward()
        opt_f.step()
"""

CORRECT = {
    "gan": _GAN.format(to_none=True, every=1),
    "gan that zeroes, with a rare generator step": _GAN.format(to_none=False, every=4),
    "gradient penalty": """
        def loss_of():
            mixed = (x + torch.randn_like(x)).requires_grad_()
            (slope,) = torch.autograd.grad(head(body(mixed).tanh()).sum(), mixed, create_graph=True)
            return head(body(x)).mean() + (slope.norm(dim=1) - 1).square().mean()
        train(loss_of, 6)
        """,
    "accumulation with clipping": f"""
        for i in range(12):
            ({FIT} / 3).backward()
            if i % 3 == 2:
                nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 1.0)
                opt.step()
                body.zero_grad(); head.zero_grad(set_to_none=False)
        """,
    "losses summed over several batches": f"""
        total = 0
        for i in range(18):
            total = total + {FIT}
            if i % 3 == 2:
                opt.zero_grad(); total.backward(); opt.step()
                total = 0
        """,
    "lbfgs": f"""
        opt = torch.optim.LBFGS([*body.parameters(), *head.parameters()], max_iter=4)
        def closure():
            opt.zero_grad()
            loss = {FIT}
            loss.backward()
            return loss
        for _ in range(5):
            opt.step(closure)
        """,
    **{
        f"maml, create_graph={second_order}": f"""
        def loss_of():
            total = 0
            for task in range(2):
                fast = [*body.parameters()]
                for _ in range(2):
                    inner = F.linear(x, *fast).square().mean()
                    slopes = torch.autograd.grad(inner, fast, create_graph={second_order})
                    fast = [p - 0.1 * slope for p, slope in zip(fast, slopes)]
                total = total + F.mse_loss(head(F.linear(x, *fast)), y)
            return total
        train(loss_of, 5)
        """
        for second_order in (True, False)
    },
    "first-order maml on copies": """
        import copy
        opt = torch.optim.Adam(body.parameters())
        for _ in range(5):
            twin = copy.deepcopy(body)
            inner = torch.optim.SGD(twin.parameters(), lr=0.1)
            inner.zero_grad(); twin(x).square().mean().backward(); inner.step()
            inner.zero_grad(); twin(x).abs().mean().backward()
            for own, other in zip(body.parameters(), twin.parameters()):
                own.grad = other.grad.clone()
            opt.step()
        """,
    "truncated backpropagation": """
        cell = nn.GRUCell(4, 6)
        opt = torch.optim.Adam([*cell.parameters(), *head.parameters()])
        state, outputs = torch.zeros(8, 6), []
        for t in range(24):
            state = cell(x, state)
            outputs.append(head(state))
            if len(outputs) == 4:
                opt.zero_grad(); F.mse_loss(sum(outputs), y).backward(); opt.step()
                state, outputs = state.detach(), []
        """,
    "critic online, actor per episode": """
        actor = nn.Linear(4, 1)
        opt_actor = torch.optim.Adam(actor.parameters())
        for episode in range(2):
            scores = []
            for t in range(7):
                policy = torch.distributions.Normal(actor(x), 1.0)
                move = policy.sample()
                value = head(body(x))
                scores.append(policy.log_prob(move) * (-move.abs() - value.detach()))
                opt.zero_grad(); F.mse_loss(value, -move.abs()).backward(); opt.step()
            opt_actor.zero_grad(); (-torch.stack(scores).mean()).backward(); opt_actor.step()
        """,
    "adversarial training": f"""
        def loss_of():
            seen = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(F.mse_loss(head(body(seen)), y), seen)
            return {FIT} + F.mse_loss(head(body(x + 0.1 * slope.sign())), y)
        train(loss_of, 5)
        """,
    "attack by hand": """
        shift = torch.zeros_like(x, requires_grad=True)
        for _ in range(5):
            F.mse_loss(head(body(x + shift)), y).backward()
            shift.data = (shift + 0.01 * shift.grad.sign()).clamp(-0.1, 0.1).data
            shift.grad.zero_()
        """,
    "input optimized through a model": """
        picture = x.clone().requires_grad_()
        opt = torch.optim.Adam([picture])
        train(lambda: head(body(picture)).square().mean(), 5)
        """,
    "weights perturbed between two backward calls": f"""
        for _ in range(5):
            opt.zero_grad()
            {FIT}.backward()
            kept = body.weight.data.clone()
            body.weight.data.add_(0.01 * body.weight.grad)
            {FIT}.backward()
            body.weight.data = kept
            opt.step()
        """,
    "momentum by hand, gradient copied first": """
        slope, speed = torch.ones(4, 1, requires_grad=True), 0
        for _ in range(5):
            F.mse_loss(x @ slope, y).backward()
            speed = 0.9 * speed + slope.grad
            slope.grad.zero_()
            with torch.no_grad():
                slope -= 0.1 * speed
        """,
    "squared gradients gathered": f"""
        fisher = 0
        for _ in range(5):
            opt.zero_grad()
            {FIT}.backward()
            fisher += sum(p.grad.square().sum() for p in opt.param_groups[0]["params"])
        """,
    "frozen body, warm-up from zero": f"""
        body.requires_grad_(False)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step / 5)
        for _ in range(5):
            opt.zero_grad(); {FIT}.backward(); opt.step(); schedule.step()
        """,
    "shared part in two optimizers": f"""
        other = torch.optim.Adam(body.parameters())
        for _ in range(5):
            opt.zero_grad(); {FIT}.backward(); opt.step(); other.step()
        """,
    "one batch skipped": f"""
        for i in range(5):
            {FIT}.backward()
            if i == 0:
                opt.zero_grad()
            opt.step()
            opt.zero_grad()
        """,
    "stable log-sum-exp": """
        def loss_of():
            scores = body(x).flatten()
            top = scores.max().detach()
            return (scores - top).exp().sum().log() + top - scores[0]
        train(loss_of)
        """,
    "distillation from itself, by hand": """
        def loss_of():
            goal = body(x * 2).softmax(1).detach()
            return (goal * goal.log()).sum() - (goal * body(x).log_softmax(1)).sum()
        train(loss_of)
        """,
    "surrogate with the value of another loss": f"""
        def loss_of():
            surrogate, shown = {FIT}, body(x).abs().mean()
            return shown.item() + (surrogate - surrogate.item())
        train(loss_of)
        """,
    "terms logged, and weighed by their size": f"""
        log = []
        def loss_of():
            fit, size = {FIT}, body(x).abs().mean()
            log.append((fit.item(), size.item(), body(x).max().item()))
            return fit + size * (fit.item() / size.item()) + 1e-6
        train(loss_of)
        """,
    "straight through, and soft threshold": """
        def loss_of():
            h = body(x)
            h = h.sign() * (h.abs() - 0.1).relu()
            h = h.round() - h.detach() + h
            return F.mse_loss(head(h + (h.floor() - h).detach()), y)
        train(loss_of)
        """,
    "attention that starts with one token": """
        def loss_of():
            h = body(x)
            return sum(head((h[:t] @ h[0]).softmax(0) @ h[:t]).square().sum() for t in (1, 2, 3))
        train(loss_of)
        """,
    "table of positions with equal sides": """
        angles = (torch.arange(6.0).unsqueeze(1) * torch.arange(6.0)).sin()
        train(lambda: F.mse_loss(head(body(x) @ angles), y))
        """,
    "last losses in a bounded queue": f"""
        from collections import deque
        recent, best = deque(maxlen=4), None
        for _ in range(9):
            loss = {FIT}
            opt.zero_grad(); loss.backward(); opt.step()
            recent.append(loss)
            best = loss if best is None or loss < best else best
        """,
    "clients that start from the server's weights": """
        for _ in range(4):
            client = nn.Linear(4, 6)
            client.load_state_dict(body.state_dict())
            opt = torch.optim.SGD(client.parameters(), lr=0.1)
            train(lambda: client(x).square().mean(), steps=1)
        """,
    "return that is computed from the action": """
        def loss_of():
            policy = torch.distributions.Normal(body(x), 1.0)
            move = policy.sample()
            reward = -move.square().mean(1, keepdim=True)
            return F.mse_loss(head(x[:, :1].expand(8, 6)), reward) - policy.log_prob(move).mean()
        train(loss_of)
        """,
    "sweep over models": """
        results = []
        for rate in (0.1, 0.01, 0.001, 0.0001):
            net = nn.Linear(4, 1)
            sgd = torch.optim.SGD(net.parameters(), lr=rate)
            for _ in range(2):
                loss = F.mse_loss(net(x), y)
                sgd.zero_grad(); loss.backward(); sgd.step()
            results.append(loss)
        """,
    "one latest loss for each agent": """
        agents = [nn.Linear(6, 1) for _ in range(4)]
        opt.add_param_group({"params": [p for agent in agents for p in agent.parameters()]})
        latest = [None] * 4
        for _ in range(4):
            for i, agent in enumerate(agents):
                latest[i] = F.mse_loss(agent(body(x)), y)
                opt.zero_grad(); latest[i].backward(); opt.step()
        """,
    "losses picked from a dictionary that also has metrics": f"""
        def terms_of():
            terms = dict(loss={FIT}, loss_size=body(x).abs().mean())
            terms["spread"] = body(x).std().item()
            return terms
        def loss_of():
            terms = terms_of()
            chosen = sum(term for name, term in terms.items() if name.startswith("loss"))
            return chosen + terms["loss"] + 1
        train(loss_of)
        """,
    "a constant term beside a metric, in a helper's records": f"""
        from types import SimpleNamespace
        def parts():
            top = body(x).max().item()
            return SimpleNamespace(fit={FIT}, top=top), dict(aux=torch.zeros(()), top=top)
        def loss_of():
            record, extras = parts()
            return record.fit + extras["aux"]
        train(loss_of)
        """,
    "a gradient that is replaced before its step": """
        w = torch.ones(2, requires_grad=True)
        opt = torch.optim.SGD([w], lr=0.1)
        for _ in range(4):
            w.sum().backward()
            (w.grad,) = torch.autograd.grad(w.square().sum(), w)
            opt.step()
        """,
    "weights swapped in the optimizer before the last step": """
        w = nn.Parameter(torch.ones(4))
        opt = torch.optim.SGD([w], lr=0.1)
        for step in range(4):
            w.square().sum().backward()
            if step == 3:
                w = opt.param_groups[0]["params"][0] = nn.Parameter(w.detach()[:2])
            opt.step(); opt.zero_grad()
        """,
    "large embedding, few rows": """
        table = nn.Embedding(20_000, 6, sparse=True)
        opt = torch.optim.SparseAdam(table.parameters())
        train(lambda: table(torch.tensor([3])).square().sum())
        """,
    "parameters swapped by conversion": f"""
        train(lambda: {FIT})
        torch.utils.swap_tensors(body.bias, nn.Parameter(torch.zeros(6)))
        train(lambda: {FIT})
        """,
}
