"""Two small fleets with queries, written and labelled by a model. None means that no skill fits."""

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
