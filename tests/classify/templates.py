"""Small chat templates, each with the habits of a family of real ones."""

EACH = "{% for m in messages %}"
CALLS = "{% for c in m.tool_calls or [] %}"
END = "{% endfor %}"
OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</>{% endif %}"
JSON_CALLS = CALLS + "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}" + END

TEMPLATES = {
    # Any role, and nothing but content.
    "smollm": EACH + "<{{ m.role }}>{{ m.content }}</>" + END + OPENING,
    # A BOS and a date; trims; calls its tools' role ipython, and quotes their results.
    "llama3": "{{ bos_token }}{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}"
    "{% endif %}" + TOOLS + EACH + "{% if m.role in ['tool', 'ipython'] %}<ipython>"
    "{{ m.content | tojson }}{% else %}<{{ m.role }}>{{ m.content | trim }}{% endif %}"
    + JSON_CALLS + "</>" + END + OPENING,
    # Skips other roles; keeps only the last turn's reasoning, and lays it out anew.
    "qwen3": TOOLS + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<{{ m.role }}>{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or "
    "(parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>\n{{ thought.strip() }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}" + JSON_CALLS + "</>" + END + OPENING,
    # The system turn goes in front of the first user turn, and other roles are refused.
    "gemma": "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for m in messages[system | int:] %}{% if m.role not in ['user', 'assistant'] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<{{ m.role }}>"
    "{% if loop.first and system %}{{ messages[0].content }} {% endif %}{{ m.content | trim }}</>"
    + END + OPENING,
    # The system turn is written only if a user's turn is the last.
    "mistral": "{{ bos_token }}{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}" + JSON_CALLS + "</>" + END,
    # A date; a developer; reasoning as `thinking`; a tool's result is named after its call.
    "gpt-oss": "{{ strftime_now('%Y-%m-%d') }}" + TOOLS + "{% set last = namespace(name='') %}"
    + EACH + "{% if m.role in ['system', 'developer'] %}<developer>{% elif m.role == 'tool' %}"
    "<functions.{{ last.name }}>{% else %}<{{ m.role }}>{% endif %}"
    "{% if m.thinking and loop.last %}<analysis>{{ m.thinking }}<final>{% endif %}{{ m.content }}"
    + CALLS + "{% set last.name = c.function.name %}" + END + JSON_CALLS + "</>" + END + OPENING,
    # Writes calls only where the content is None.
    "deepseek": EACH + "<{{ m.role }}>{% if m.content is none %}" + CALLS
    + "{{ c.function.name + ' ' + c.function.arguments }}" + END
    + "{% else %}{{ m.content }}{% endif %}</>" + END,
    "joins arguments": EACH + "{{ m.content }}" + CALLS
    + "{{ c.function.name + ' ' + c.function.arguments }}" + END + "</>" + END,
    "prints arguments": EACH + "{{ m.content }}" + CALLS
    + "{{ c.function.name }} {{ c.function.arguments }}" + END + "</>" + END,
    "lists arguments": EACH + "{{ m.content }}" + CALLS + "{{ c.function.name }} "
    "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}" + END + END + "</>" + END,
}  # fmt: skip
