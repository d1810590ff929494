"""Small fleets with queries, written and labelled by a model. None means that no skill fits."""

# Descriptions only, as docstrings give them.
ENGLISH = {
    "summarise": "Shorten a long text to its main points",
    "translate": "Translate a text into another language, such as French or German",
    "refund": "Give a customer the money back for an order",
    "track_parcel": "Find out where a parcel is and when it will be delivered",
    "weather": "Get the weather forecast for a city",
    "book_meeting": "Schedule a meeting in the calendar and invite people to it",
    "review_code": "Review a pull request and point out bugs in the code",
    "reset_password": "Help a user who cannot log in to reset the password",
}
ENGLISH_QUERIES = {
    "summarise": [
        "please summarize this article for me",
        "what are the main points of this report?",
        "this is too long, can you make it shorter",
    ],
    "translate": [
        "I need a translation of this letter",
        "how do you say good morning in German",
        "put this into French",
    ],
    "refund": [
        "I want my money back",
        "the kettle arrived broken and I would like a refund please",
        "order 4411 should be refunded",
    ],
    "track_parcel": [
        "where is my parcel?",
        "when will my package be delivered",
        "can you give me the tracking status of shipment 88",
    ],
    "weather": [
        "what's the weather like in Paris tomorrow",
        "is rain forecast for the weekend?",
        "do I need an umbrella today",
    ],
    "book_meeting": [
        "set up a meeting with Ana on Friday",
        "put a call with the sales team in my calendar",
        "can we schedule something for next week",
    ],
    "review_code": [
        "are there any bugs in this function",
        "have a look at my pull request",
        "could you review the patch that I pushed this morning",
    ],
    "reset_password": [
        "I forgot my password",
        "I can't log in to my account",
        "locked out, need a reset link",
    ],
    None: [
        "tell me a joke",
        "what is the capital of Peru",
        "play some jazz in the kitchen",
        "how do I bake a loaf of bread",
        "who won the game last night",
        "is it a good time to buy a house",
        "turn off the lights",
        "write a poem for the end of the year",
        "where can I learn to dance",
        "xqzv blorf",
        "and the of to a in it is",
        "my cat is ill and will not eat",
    ],
}

CHINESE = {
    "s1": ("把长文章压缩成简短的摘要", "总结一下这段话", "提炼要点"),
    "s2": ("把文本翻译成其他语言", "这句话用英语怎么说", "帮我译成日文"),
    "s3": ("为订单办理退款", "我要退货", "把钱退给我"),
    "s4": ("查询快递的物流进度", "我的包裹到哪了", "什么时候发货"),
    "s5": ("查询城市的天气预报", "明天会下雨吗", "今天气温多少度"),
    "s6": ("安排会议并邀请同事参加", "订一间会议室", "下周一开个会"),
}
CHINESE_QUERIES = {
    "s1": ["帮我给这篇文章写个摘要", "请总结这份报告", "这篇论文的要点是什么"],
    "s2": ["请把这封信翻译一下", "谢谢用法语怎么说", "把合同译成英文"],
    "s3": ["东西坏了，我想退款", "订单123能退吗", "不想要了，申请退货"],
    "s4": ["快递怎么还没到", "帮我查一下物流", "包裹现在在哪里"],
    "s5": ["北京明天天气怎么样", "周末下雨吗", "上海现在多少度"],
    "s6": ["帮我安排周五的会议", "下午三点和销售部开会", "还有空的会议室吗"],
    None: [
        "给我讲个笑话",
        "播放一首歌",
        "红烧肉怎么做",
        "秘鲁的首都是哪里",
        "把灯关掉",
        "我的猫生病了",
        "昨晚谁赢了比赛",
        "帮我买一张火车票",
    ],
}

# A description and five examples.
OFFICE = {
    "restart_service": (
        "Restart a service that has crashed or hangs",
        "restart the billing service",
        "nginx is hanging, bounce it",
        "can you reboot the api server",
        "the worker crashed, bring it back up",
        "kill and relaunch the cache daemon",
    ),
    "search_logs": (
        "Search the logs for errors and stack traces",
        "find errors in the gateway logs",
        "show me the stack traces from last night",
        "grep the logs for timeout",
        "what did the scheduler log at 3am",
        "any exceptions in the last hour?",
    ),
    "grant_access": (
        "Give a colleague access to a repository or a system",
        "give Maria access to the analytics repo",
        "I need permission for the billing dashboard",
        "add Tom to the admins group",
        "can you grant me read rights on the warehouse",
        "our intern can't open the wiki",
    ),
    "review_contract": (
        "Review a contract and flag risky clauses",
        "review this NDA",
        "is there anything risky in the supplier agreement",
        "check the liability clause",
        "can you look over the lease before I sign",
        "what are the termination terms in this contract",
    ),
    "file_expense": (
        "File an expense claim from a receipt",
        "I need to claim my taxi fare",
        "submit this receipt",
        "reimburse me for the conference ticket",
        "file an expense report for the Berlin trip",
        "how do I get my lunch with the client paid back",
    ),
    "screen_resume": (
        "Screen a candidate's resume against a job opening",
        "screen these CVs for the backend role",
        "is this candidate a good fit",
        "rank the applicants for the designer job",
        "does her resume show enough experience",
        "shortlist five people for interview",
    ),
    "plot_chart": (
        "Draw a chart from a table of data",
        "plot revenue by month",
        "make a bar chart of signups",
        "graph these numbers",
        "can you visualise the survey results",
        "draw a histogram of response times",
    ),
    "book_doctor": (
        "Book an appointment with a doctor",
        "I need to see a doctor",
        "book me a check-up next week",
        "is Dr Chen free on Tuesday",
        "make an appointment with the dermatologist",
        "can I get a slot at the clinic today",
    ),
}
OFFICE_QUERIES = {
    "restart_service": [
        "please restart postgres on staging",
        "the search service hangs again",
        "bounce the web workers",
        "could you bring the auth server back up",
    ],
    "search_logs": [
        "look in the logs for request 8812",
        "are there errors from the importer today",
        "I need the stack trace of that crash",
        "show me what the proxy logged",
    ],
    "grant_access": [
        "please grant Lee write access",
        "I don't have permission to see the repository",
        "add me to the oncall group",
        "how do I get access to grafana",
    ],
    "review_contract": [
        "please review the attached contract",
        "are these clauses safe to sign",
        "look over the vendor agreement for me",
        "does this NDA have anything unusual",
    ],
    "file_expense": [
        "here is a receipt to expense",
        "can I be reimbursed for my monitor",
        "claim 40 euros for parking",
        "submit my travel expenses",
    ],
    "screen_resume": [
        "go through the resumes we got today",
        "which applicants should we interview",
        "is he qualified for the analyst opening",
        "rate this CV",
    ],
    "plot_chart": [
        "I want a pie chart of costs",
        "plot churn over the last year",
        "turn this table into a graph",
        "show sales per region as a line chart",
    ],
    "book_doctor": [
        "I'd like a doctor's appointment",
        "when can the GP see me",
        "book a visit to the clinic for my son",
        "any free slots with a cardiologist",
    ],
}

# The default model has tokens for these letters, but for no words.
RUSSIAN = {
    "s1": (
        "Оформить возврат денег за заказ",
        "я хочу вернуть деньги",
        "как оформить возврат товара",
        "верните мне оплату за заказ",
        "товар пришёл сломанным, нужен возврат",
        "можно ли вернуть покупку",
    ),
    "s2": (
        "Узнать, где находится посылка и когда её доставят",
        "где моя посылка",
        "когда приедет курьер",
        "как отследить доставку",
        "мой заказ до сих пор не пришёл",
        "какой статус у отправления",
    ),
    "s3": (
        "Показать прогноз погоды для города",
        "какая завтра погода",
        "будет ли сегодня дождь",
        "сколько градусов на улице",
        "мне нужен прогноз на выходные",
        "в Москве сейчас холодно?",
    ),
    "s4": (
        "Назначить встречу и пригласить коллег",
        "назначь встречу на пятницу",
        "мне нужно собрать совещание",
        "пригласи Анну на созвон",
        "забронируй переговорную на завтра",
        "можно поставить встречу в календарь",
    ),
    "s5": (
        "Перевести текст на другой язык",
        "переведи это на английский",
        "как сказать спасибо по-французски",
        "мне нужен перевод письма",
        "что значит это немецкое слово",
        "можешь перевести договор",
    ),
    "s6": (
        "Сбросить пароль, если не получается войти",
        "я забыл пароль",
        "не могу войти в аккаунт",
        "как сменить пароль",
        "мою учётную запись заблокировали",
        "пришлите ссылку для сброса",
    ),
}
RUSSIAN_QUERIES = {
    "s1": [
        "мне нужен возврат за наушники",
        "верните деньги пожалуйста",
        "как мне вернуть этот товар",
        "хочу отказаться от покупки и получить деньги",
    ],
    "s2": [
        "подскажите, где сейчас посылка",
        "когда будет доставка",
        "я хочу отследить отправление",
        "курьер так и не приехал",
    ],
    "s3": [
        "какая погода в Казани",
        "завтра будет дождь или снег",
        "скажи прогноз на неделю",
        "сколько сейчас градусов в Сочи",
    ],
    "s4": [
        "поставь встречу с Олегом на среду",
        "я хочу назначить совещание",
        "есть ли свободная переговорная",
        "организуй созвон с отделом продаж",
    ],
    "s5": [
        "переведи статью на испанский",
        "как будет кошка по-английски",
        "нужен перевод с китайского",
        "помоги перевести это сообщение",
    ],
    "s6": [
        "не помню свой пароль",
        "у меня не получается войти",
        "сбросьте мне пароль пожалуйста",
        "как восстановить доступ к аккаунту",
    ],
}
