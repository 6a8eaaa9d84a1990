"""Which result answers which call. Most templates show no ids, so the model has only their order to go by."""

from model_executor.requests.history import Message


def with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, and the results that follow it if it has calls."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def calls_as_answered(message: Message, results: list[Message]) -> Message:
    """With its calls in the order of their results, and unanswered ones last. Results stay put, as their images do."""
    calls = message.get("tool_calls", ())
    asked = {str(call.get("id")): call for call in calls}
    answered = [str(result.get("tool_call_id")) for result in results]
    if not answered or len(asked) < len(calls) or not asked.keys() >= set(answered):
        return message  # The ids do not tell.
    return message | {"tool_calls": [asked[each] for each in dict.fromkeys([*answered, *asked])]}
